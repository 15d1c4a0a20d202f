"""Finds the operators that the runtime has no kernel for, which would fail only on the device."""

from collections.abc import Iterable, Iterator

import executorch.kernels.quantized  # noqa: F401 - registers the kernels that our runtimes link
import torch
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from executorch.runtime import Runtime

from torch_exporter.errors import ExportError
from torch_exporter.lowering.origins import origin_of

# Lowering replaces these with operators of other names.
_REWRITTEN = ("aten::alias", "aten::clone", "aten::empty", "aten::_to_copy", "aten::sym_")


def operator_nodes(module: torch.fx.GraphModule) -> Iterator[tuple[str, torch.fx.Node]]:
    """With their names. Those of its branches count too, but not those of its delegates."""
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


def submodules(module: torch.fx.GraphModule) -> dict[str, str]:
    """For each operator, one part of the model that uses it."""
    return {name: origin_of(node).submodule for name, node in operator_nodes(module)}


def require(method: str, operators: Iterable[str], places: dict[str, str]) -> None:
    """`operators` are spelt as in a program, such as aten::add.out."""
    _refuse(method, set(operators) - Runtime.get().operator_registry.operator_names, places)


def diagnose(method: str, program: torch.export.ExportedProgram) -> None:
    """For a program that would not lower. ExecuTorch's own error seldom names the operator."""
    known = {name.partition(".")[0] for name in Runtime.get().operator_registry.operator_names}
    try:
        places = submodules(program.run_decompositions().graph_module)
    except Exception:
        return  # The first error stands.
    lacking = {name for name in places if known.isdisjoint([name, f"{name}_copy"])}
    _refuse(method, {name for name in lacking if not name.startswith(_REWRITTEN)}, places)


def _refuse(method: str, operators: set[str], places: dict[str, str]) -> None:
    lines = []
    for name in sorted(operators):
        place = places.get(name.partition(".")[0])
        lines.append(f"  {name}, in submodule '{place}'" if place else f"  {name}")
    if lines:
        raise ExportError(
            "\n".join([f"'{method}' needs operators that ExecuTorch has no kernel for:", *lines])
            + "\nWrite that part with other operators, or use another back end."
        )
