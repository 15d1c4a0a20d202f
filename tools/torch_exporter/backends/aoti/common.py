"""What AOTInductor for the CPU and for CUDA share, besides `inductor_patches`."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch._inductor import config

from torch_exporter.capture.graph import all_nodes
from torch_exporter.errors import ExportError


def merge_options(
    options: Mapping[str, Any], fixed: Mapping[str, Any], reserved_prefixes: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Returns the user's Inductor options with the rule's. Raises if one would have no effect."""
    known = config.get_config_copy()
    for key in options:
        if key in fixed or key.startswith(reserved_prefixes):
            raise ExportError(f"`options`: '{key}' is set by the rule, and cannot be changed.")
        if key not in known:
            raise ExportError(f"`options`: '{key}' is not in torch._inductor.config.")
    return {**options, **fixed}


def count_operators(program: torch.export.ExportedProgram, extern: str | None) -> dict[str, int]:
    """Counts compiled operators and fallbacks. `extern` is Inductor's JSON list of the latter."""
    nodes = all_nodes(program.graph_module)
    operators = sum(isinstance(node.target, torch._ops.OpOverload) for node in nodes)
    dispatched = len(json.loads(extern)["nodes"]) if extern else 0
    return {"compiled": max(operators - dispatched, 0), "dispatched": dispatched}
