"""Finds the operators that the runtime has no kernel for, which would fail only on the device."""

import collections
import functools
from collections.abc import Iterable, Iterator, Mapping

import executorch.kernels.quantized  # noqa: F401 - registers the kernels that our runtimes link
import torch
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from executorch.runtime import Runtime

from torch_exporter.blockers import Blocked
from torch_exporter.lowering.provenance import Origin, origin_of

# Lowering replaces these with operators of other names.
_REWRITTEN = (
    "aten::alias",
    "aten::clone",
    "aten::empty",
    "aten::_to_copy",
    "aten::sym_",
    "aten::linear",
    "aten::max_pool2d",
)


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


def origins_by_operator(module: torch.fx.GraphModule) -> dict[str, list[Origin]]:
    """Returns, for each operator, those of the model that it comes from."""
    origins = collections.defaultdict(list)
    for name, node in operator_nodes(module):
        origins[name].append(origin_of(node))
    return origins


def require_registered(operators: Iterable[str], origins: Mapping[str, list[Origin]]) -> None:
    """Raises if the runtime lacks a kernel for one of `operators`, such as aten::add.out."""
    missing = set(operators) - Runtime.get().operator_registry.operator_names
    _raise_if_any((name, origins.get(name.partition(".")[0])) for name in sorted(missing))


@functools.cache
def _kernel_names() -> set[str]:
    return {name.partition(".")[0] for name in Runtime.get().operator_registry.operator_names}


def is_known(name: str) -> bool:
    """Whether the runtime has a kernel for some overload of an operator such as aten::add."""
    return name.startswith(_REWRITTEN) or not _kernel_names().isdisjoint([name, f"{name}_copy"])


def require_known(programs: Iterable[torch.export.ExportedProgram]) -> None:
    """Raises if the runtime has no kernel at all for an operator of these decomposed programs."""
    _raise_if_any(
        (name, origins)
        for program in programs
        for name, origins in origins_by_operator(program.graph_module).items()
        if not is_known(name)
    )


def _raise_if_any(missing: Iterable[tuple[str, list[Origin] | None]]) -> None:
    blockers = [
        each.blocker(
            f"through {name}" * (name.partition(".")[0].replace("::", ".") not in each.operator)
        )
        for name, origins in missing
        for each in origins or [Origin(name, "")]
    ]
    if blockers:
        raise Blocked("ExecuTorch has no kernel for these operators", blockers)
