"""Traces one method into a functional graph, which takes its state and returns the new state."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind, OutputKind

from torch_artifacts.containers import children_of
from torch_artifacts.errors import InputError
from torch_artifacts.pytree import TreeSpec
from torch_artifacts.signature import (
    Axis,
    Dim,
    MethodSignature,
    Parameter,
    TensorSpec,
    UnknownAxis,
    Variant,
)
from torch_exporter.capture import (
    assigned_buffers,
    custom_operators,
    derived_axes,
    early_decompositions,
    guards,
    substitutes,
)
from torch_exporter.capture.bounds import bound_by_input, upper_bound
from torch_exporter.capture.flat_export import export_flat
from torch_exporter.capture.graph import dynamic_axes
from torch_exporter.capture.input_shapes import spec_of
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.model.arguments import Arguments, describe
from torch_exporter.model.user_model import UserModel


@dataclasses.dataclass(frozen=True)
class Traced:
    """The graph takes `reads`, then the inputs. It returns `writes`' new values, then outputs."""

    dims: Mapping[str, Dim]  # The sizes that it holds for.
    absent: tuple[str, ...]  # The optional inputs that it was traced without.
    outputs: tuple[TensorSpec, ...]
    program: torch.export.ExportedProgram
    reads: Mapping[str, torch.Tensor]  # The keys are paths in the model.
    writes: tuple[str, ...]


class _FlatMethod(torch.nn.Module):
    """Calls a method on flat tensors. The model is a child, so that export sees its buffers."""

    def __init__(
        self,
        model: torch.nn.Module,
        signature: MethodSignature,
        template: Arguments,
        flatten: Callable[[Any], Iterable[Any]],
        on_change: Callable[[str], None],  # It gets the name of each input changed in place.
    ) -> None:
        super().__init__()
        self.model = model
        self.signature = signature
        self.template = template
        self.flatten = flatten
        self.on_change = on_change

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        signature = self.signature
        pairs = zip(signature.inputs, derived_axes.related(signature.inputs, tensors), strict=True)
        inputs = [x.clone() if spec.name in signature.updates else x for spec, x in pairs]
        arguments = self.template.with_inputs(signature, inputs)
        method = self.model if signature.name == "forward" else getattr(self.model, signature.name)
        before = assigned_buffers.snapshot(self.model)
        versions = [] if torch.compiler.is_dynamo_compiling() else [x._version for x in inputs]
        result = method(*arguments.args, **arguments.kwargs)
        for spec, tensor, version in zip(signature.inputs, inputs, versions, strict=False):
            if tensor._version != version:
                self.on_change(spec.name)
        outputs = [*map(_as_tensor, self.flatten(result)), *signature.updated(inputs)]
        return assigned_buffers.write_back(before, outputs)


class Tracer:
    """Traces one method. The first trace fills in the structure of the signature's result."""

    def __init__(
        self,
        model: UserModel,
        method: str,
        parameters: tuple[Parameter, ...],
        inputs: tuple[TensorSpec, ...],
    ) -> None:
        self._model, self._names = model, list[str]()
        self._template = model.inputs(method, model.smallest_sizes, 0)
        self.signature = MethodSignature(method, parameters, TreeSpec("constant"), inputs, ())

    def trace(self, dims: Mapping[str, Dim], absent: tuple[str, ...]) -> Traced:
        """Returns a graph that is valid for every size in `dims`, or raises RangeError."""
        name = self.signature.name
        method = Variant(name, dims, absent, ()).as_method(self.signature)
        inputs, all_dims = derived_axes.as_dims(method.inputs, dims)
        changed: set[str] = set()
        described: list[tuple[TreeSpec, list[str]]] = []

        def describe_and_flatten(value: Any) -> Iterable[Any]:
            if self._names:
                with contextlib.suppress(InputError):
                    found = _leaves(self.signature.result, value)
                    if all(each is not None and not children_of(each)[0] for each in found):
                        return found
                raise ExportError(
                    f"'{name}' must return the same structure and constants at all sizes, and with "
                    "or without optional inputs. Change the code, or narrow `dims`."
                )
            leaves: dict[str, Any] = {}
            described.append((describe(value, "output", leaves), list(leaves)))
            return leaves.values()

        @substitutes.applied()
        def export() -> torch.export.ExportedProgram:
            flat = _FlatMethod(
                self._model.module, method, self._template, describe_and_flatten, changed.add
            )
            program = export_flat(flat, inputs, all_dims)
            if self._model.spec.strict:
                # Dynamo would drop what the first pass recorded, so that pass is still needed.
                result = described[-1][0] if described else self.signature.result
                flat.flatten = lambda value: _leaves(result, value)
                program = export_flat(flat, inputs, all_dims, strict=True)
            return early_decompositions.apply(program)

        def require_whole_range(program: torch.export.ExportedProgram) -> None:
            guards.require_whole_range(program.graph_module, inputs, all_dims, "the model's code")

        sizes = "".join(
            f", {x} in {dim.min}..{dim.max}"
            for x, dim in dims.items()
            if dim != self._model.spec.dims[x]
        )
        with (
            while_doing(f"tracing '{name}'{sizes}{''.join(f', {x}=None' for x in absent)}"),
            assigned_buffers.keep_needed_copies(),
        ):
            program = custom_operators.export_inlined(export, require_whole_range)
        require_whole_range(program)
        _drop_unused_results(program)
        changed.update(_changed_inputs(program, inputs))
        if not changed <= set(method.updates):
            updates = tuple(x.name for x in inputs if x.name in (*changed, *method.updates))
            self.signature = dataclasses.replace(self.signature, updates=updates)
            return self.trace(dims, absent)
        if described:
            result, paths = described[-1]
            self.signature = dataclasses.replace(self.signature, result=result)
            self._names = [x.removeprefix("output." if result.keys else "") for x in paths]
        if not (names := [*self._names, *(f"updated.{each}" for each in method.updates)]):
            raise ExportError(f"'{name}' returns no tensor. Return one, such as its new state.")
        outputs = output_specs(program.graph, inputs, names)
        return Traced(dims, absent, outputs, program, *_reads_and_writes(program, name))


def _drop_unused_results(program: torch.export.ExportedProgram) -> None:
    """Each `x.to(dtype)` leaves a check of x's dtype, which alone would keep x computed."""
    check = torch.ops.aten._assert_tensor_metadata.default
    for node in program.graph.find_nodes(op="call_function", target=check):
        program.graph.erase_node(node)
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()


def _changed_inputs(
    program: torch.export.ExportedProgram, inputs: Sequence[TensorSpec]
) -> list[str]:
    graph = program.graph_signature
    return [inputs[graph.user_inputs.index(x)].name for x in graph.user_inputs_to_mutate.values()]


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
    program: torch.export.ExportedProgram, method: str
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
    written = (x.target for x in graph.output_specs if x.kind is not OutputKind.USER_OUTPUT)
    return reads, tuple(str(path).removeprefix("model.") for path in written)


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
            return UnknownAxis(upper_bound(length))
        offset, term = sympy.expand(length.node.expr.xreplace(in_dims)).as_coeff_Add()
        scale, dim = term.as_coeff_Mul()
        if not (dim.is_Symbol and scale.is_Integer and offset.is_Integer):
            return int(offset) if term == 0 else UnknownAxis(upper_bound(length))
        return Axis(dim.name, int(scale), int(offset))

    for node in graph.nodes:
        bound_by_input(node)
    results: Any = graph.output_node().args[0]
    values = [node.meta["val"] for node in results[-len(names) :]]
    return tuple(
        spec_of(name, value, tuple(map(axis_of, value.shape)))
        for name, value in zip(names, values, strict=True)
    )
