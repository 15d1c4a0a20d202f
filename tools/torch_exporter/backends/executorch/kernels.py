"""Finds the operators that the runtime has no kernel for, which would fail only on the device."""

from collections.abc import Iterable, Iterator

import executorch.kernels.quantized  # noqa: F401 - registers the kernels that our runtimes link
import torch
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from executorch.runtime import Runtime

from torch_exporter.errors import ExportError
from torch_exporter.lowering.provenance import origin_of

# Lowering replaces these with operators of other names.
_REWRITTEN = ("aten::alias", "aten::clone", "aten::empty", "aten::_to_copy", "aten::sym_")


def operator_nodes(module: torch.fx.GraphModule) -> Iterator[tuple[str, torch.fx.Node]]:
    """Yields each operator's name and node, including those in branches but not in delegates."""
    for node in module.graph.nodes:
        is_effect = node.target is torch.ops.higher_order.with_effects
        target = node.args[1] if is_effect else node.target
        if isinstance(target, EdgeOpOverload | torch._ops.OpOverload) and (
            is_effect or target._schema.returns
        ):
            yield target._schema.name, node
    for child in module.children():
        if isinstance(child, torch.fx.GraphModule):
            yield from operator_nodes(child)


def submodules_by_operator(module: torch.fx.GraphModule) -> dict[str, str]:
    """Returns, for each operator, one submodule of the model that uses it."""
    return {name: origin_of(node).submodule for name, node in operator_nodes(module)}


def require_registered(method: str, operators: Iterable[str], submodules: dict[str, str]) -> None:
    """Raises if the runtime lacks a kernel for one of `operators`, such as aten::add.out."""
    missing = set(operators) - Runtime.get().operator_registry.operator_names
    _raise_if_any(method, missing, submodules)


def diagnose(method: str, program: torch.export.ExportedProgram) -> None:
    """Raises if a missing kernel explains why lowering failed. ExecuTorch seldom names it."""
    known = {name.partition(".")[0] for name in Runtime.get().operator_registry.operator_names}
    try:
        submodules = submodules_by_operator(program.run_decompositions().graph_module)
    except Exception:
        return  # The first error stands.
    missing = {name for name in submodules if known.isdisjoint([name, f"{name}_copy"])}
    _raise_if_any(method, {name for name in missing if not name.startswith(_REWRITTEN)}, submodules)


def _raise_if_any(method: str, operators: set[str], submodules: dict[str, str]) -> None:
    lines = []
    for name in sorted(operators):
        submodule = submodules.get(name.partition(".")[0])
        lines.append(f"  {name}, in submodule '{submodule}'" if submodule else f"  {name}")
    if lines:
        raise ExportError(
            "\n".join([f"'{method}' needs operators that ExecuTorch has no kernel for:", *lines])
            + "\nWrite that part with other operators, or use another back end."
        )
