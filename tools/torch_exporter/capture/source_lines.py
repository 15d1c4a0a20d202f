"""Finds the source lines that an operator comes from. The stored graph holds none.

This replaces a private method of torch.fx, which would keep only frames that are named `forward`.
tests/unit/debugging fails if it moves.
"""

import functools
import re
import traceback
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import torch

from torch_exporter import errors
from torch_exporter.blockers import source_key
from torch_exporter.capture.capture import Capture, capture
from torch_exporter.capture.graph import all_nodes, submodule_of
from torch_exporter.model.user_model import UserModel

_MAX_CALLS = 4
_FRAME = re.compile(r'File "(.+)", line (\d+)')


def capture_with_lines(model: UserModel, root: Path) -> tuple[Capture, dict[torch.fx.Node, str]]:
    """Captures the model, and also returns the source lines of each node."""
    is_users = functools.cache(lambda filename: errors.is_user_file(filename, root))

    def users_frames(_: object, frames: traceback.StackSummary) -> traceback.StackSummary:
        return traceback.StackSummary.from_list([x for x in frames if is_users(x.filename)])

    @functools.cache
    def text_of(stack_trace: str) -> str:
        places = [(file, int(line)) for file, line in _FRAME.findall(stack_trace) if is_users(file)]
        return errors.relative_to(root, "\n".join(errors.source_lines(places)))

    with mock.patch.object(torch.fx.proxy.TracerBase, "_filter_traceback_frames", users_frames):
        captured = capture(model)
    modules = (each.program.graph_module for each in captured.graph.methods.values())
    nodes = (node for module in modules for node in all_nodes(module))
    return captured, {node: text_of(node.meta.get("stack_trace") or "") for node in nodes}


def by_operator(texts: Mapping[torch.fx.Node, str]) -> dict[str, list[str]]:
    """Returns the innermost line of each call, by the key that a blocker has."""
    lines: dict[str, dict[str, None]] = {}
    for node, text in texts.items():
        if text and node.op == "call_function":
            key = source_key(str(node.target), submodule_of(node))
            lines.setdefault(key, {})["\n".join(text.splitlines()[-2:])] = None
    return {key: list(each)[:_MAX_CALLS] for key, each in lines.items()}
