"""Traces one method into a functional graph, which takes its state and returns the new state."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from torch_artifacts.pytree import TreeSpec
from torch_artifacts.signature import Axis, MethodSignature, TensorSpec, UnknownAxis
from torch_exporter.capture import assigned_buffers, custom_operators, early_decompositions, guards
from torch_exporter.capture.flat_export import export_flat
from torch_exporter.capture.graph import dynamic_axes
from torch_exporter.capture.input_shapes import infer_inputs, spec_of
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.model.arguments import Arguments, describe
from torch_exporter.model.user_model import UserModel


@dataclasses.dataclass(frozen=True)
class Traced:
    """The graph takes `reads`, then the inputs. It returns `writes`' new values, then outputs."""

    signature: MethodSignature
    program: torch.export.ExportedProgram
    reads: Mapping[str, torch.Tensor]  # The keys are paths in the model.
    writes: tuple[str, ...]


class _FlatMethod(torch.nn.Module):
    """Calls a method on flat tensors. The model is a child, so that export sees its buffers."""

    def __init__(
        self,
        model: torch.nn.Module,
        method: str,
        template: Arguments,
        flatten: Callable[[Any], Iterable[Any]],
    ) -> None:
        super().__init__()
        self.model = model
        self.method = method
        self.template = template
        self.flatten = flatten

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        arguments = self.template.with_tensors(tensors)
        method = self.model if self.method == "forward" else getattr(self.model, self.method)
        before = assigned_buffers.snapshot(self.model)
        result = method(*arguments.args, **arguments.kwargs)
        return assigned_buffers.write_back(before, list(map(_as_tensor, self.flatten(result))))


def trace(model: UserModel, method: str) -> Traced:
    """Returns the method's graph and signature, valid for every size of each dim."""
    parameters, inputs = infer_inputs(model, method)
    dims = model.spec.dims
    template = model.inputs(method, model.smallest_sizes, 0)
    result = TreeSpec("constant")
    names: list[str] = []

    def describe_and_flatten(value: Any) -> Iterable[Any]:
        nonlocal result, names
        leaves: dict[str, Any] = {}
        result = describe(value, "output", leaves)
        names = list(leaves)
        return leaves.values()

    def export() -> torch.export.ExportedProgram:
        flat = _FlatMethod(model.module, method, template, describe_and_flatten)
        program = export_flat(flat, inputs, dims)
        if model.spec.strict:
            # Dynamo would drop what the first pass recorded, so that pass is still needed.
            flat.flatten = lambda value: _leaves(result, value)
            program = export_flat(flat, inputs, dims, strict=True)
        return early_decompositions.apply(program)

    def require_whole_range(program: torch.export.ExportedProgram) -> None:
        guards.require_whole_range(program.graph_module, inputs, dims, "the model's code")

    with while_doing(f"tracing '{method}'"), assigned_buffers.keep_buffers_distinct():
        program = custom_operators.export_inlined(export, require_whole_range)
    require_whole_range(program)
    if not names:
        raise ExportError(f"'{method}' returns no tensor. Return one, such as its new state.")
    if result.keys:
        names = [name.removeprefix("output.") for name in names]

    reads, writes = _reads_and_writes(program, method, inputs)
    outputs = output_specs(program.graph, inputs, names)
    signature = MethodSignature(method, parameters, result, inputs, outputs)
    return Traced(signature, program, reads, writes)


def _leaves(tree: TreeSpec, value: Any) -> list[Any]:
    leaves: list[Any] = []
    tree.flatten(value, "output", leaves)
    return leaves


def _as_tensor(leaf: Any) -> torch.Tensor:
    if isinstance(leaf, torch.Tensor):
        return leaf
    if isinstance(leaf, bool | torch.SymBool):
        return torch.scalar_tensor(leaf, dtype=torch.bool)
    is_float = isinstance(leaf, float | torch.SymFloat)
    return torch.scalar_tensor(leaf, dtype=torch.float64 if is_float else torch.int64)


def _reads_and_writes(
    program: torch.export.ExportedProgram, method: str, inputs: tuple[TensorSpec, ...]
) -> tuple[dict[str, torch.Tensor], tuple[str, ...]]:
    """Returns the model's tensors that the graph takes, and the paths of those that it updates."""
    graph = program.graph_signature
    tensors = {**program.state_dict, **program.constants}
    reads = {}
    for spec in graph.input_specs:
        if spec.kind is not InputKind.USER_INPUT:
            value = tensors.get(spec.target or "")
            if type(value) not in (torch.Tensor, torch.nn.Parameter):
                raise ExportError(f"'{method}' uses {spec.target}, which is not a plain tensor.")
            assert spec.target and isinstance(value, torch.Tensor)
            reads[spec.target.removeprefix("model.")] = value.detach()
    writes = []
    for output in graph.output_specs:
        if output.kind is OutputKind.USER_INPUT_MUTATION:
            name = inputs[graph.user_inputs.index(output.target)].name
            raise ExportError(
                f"'{method}' changes its input '{name}' in place, which an artifact never does. "
                "Clone it first, and return the new value or keep it in a buffer."
            )
        if output.kind is not OutputKind.USER_OUTPUT:
            assert output.target
            writes.append(output.target.removeprefix("model."))
    return reads, tuple(writes)


def output_specs(
    graph: torch.fx.Graph, inputs: tuple[TensorSpec, ...], names: list[str]
) -> tuple[TensorSpec, ...]:
    """Returns specs for the graph's last `len(names)` results. `inputs` are its last arguments."""
    in_dims: dict[sympy.Expr, sympy.Expr] = {}
    for axis, length in dynamic_axes(graph, inputs):
        for symbol in length.node.expr.free_symbols if isinstance(length, torch.SymInt) else ():
            equation = length.node.expr - axis.scale * sympy.Symbol(axis.dim) - axis.offset
            (in_dims[symbol],) = sympy.solve(equation, symbol)

    def axis_of(length: int | torch.SymInt) -> int | Axis | UnknownAxis:
        if isinstance(length, int):
            return length
        if not length.node.expr.free_symbols <= in_dims.keys():
            return UnknownAxis(_upper_bound(length))
        offset, term = sympy.expand(length.node.expr.xreplace(in_dims)).as_coeff_Add()
        scale, dim = term.as_coeff_Mul()
        if not (dim.is_Symbol and scale.is_Integer and offset.is_Integer):
            return int(offset) if term == 0 else UnknownAxis(_upper_bound(length))
        return Axis(dim.name, int(scale), int(offset))

    results: Any = graph.output_node().args[0]
    values = [node.meta["val"] for node in results[-len(names) :]]
    return tuple(
        spec_of(name, value, tuple(map(axis_of, value.shape)))
        for name, value in zip(names, values, strict=True)
    )


def _upper_bound(length: torch.SymInt) -> int | None:
    """Returns the most that the length can be at any sizes and values, if tracing found a limit."""
    node: Any = length.node
    ranges = node.shape_env.var_to_range
    # Tracing raises a dim's minimum to 2, though a call may give it 0 or 1.
    widened = {
        symbol: ranges[symbol] if ranges[symbol].lower > 2 else ranges[symbol] | ValueRanges(0, 0)
        for symbol in node.expr.free_symbols
    }
    upper = bound_sympy(node.expr, widened).upper
    return int(upper) if isinstance(upper, sympy.Integer) and upper < sys.maxsize - 1 else None
