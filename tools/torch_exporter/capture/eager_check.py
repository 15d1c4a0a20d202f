"""Compares the captured graph with eager PyTorch, to catch what tracing silently leaves out."""

import contextlib
import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from torch_artifacts.axes import ABSENT
from torch_artifacts.signature import MethodSignature, Signature, TensorSpec, UnknownAxis, Variant
from torch_artifacts.tensors import in_layout
from torch_artifacts.testing.cases import Expected
from torch_artifacts.testing.compare import Tolerances, mismatch
from torch_exporter.capture import cuts, derived_axes, guards
from torch_exporter.capture.graph import Graph, Interpreter, all_nodes
from torch_exporter.capture.narrowing import variants_of
from torch_exporter.errors import ExportError
from torch_exporter.model.eager import Eager
from torch_exporter.model.user_model import UserModel
from torch_exporter.validation.rounding import SimulatedRounding, with_rounding_error

_ROUNDS = 2  # State that the first round of calls leaves behind shows in the second.


@dataclasses.dataclass(frozen=True)
class Mismatch:
    method: str
    variant: str
    error: cuts.RangeError  # It has a cut if the graph is right at other sizes.


def first_mismatch(
    model: UserModel, signature: Signature, graph: Graph, tensors: Mapping[str, torch.Tensor]
) -> Mismatch | None:
    """Returns where a graph's outputs differ from eager's. Raises ExportError if one is random."""
    for name, method_graph in graph.methods.items():
        _reject_randomness(name, method_graph.program)
    eager = Eager(model, signature)

    def compare(sizes: cuts.Sizes, absent: Collection[str]) -> tuple[str, Variant, str] | None:
        weights = {**tensors, **{spec.name: tensors[spec.name].clone() for spec in signature.state}}
        history = []
        for call, (name, method) in itertools.product(range(_ROUNDS), signature.methods.items()):
            given = zip(
                method.inputs, model.inputs(name, sizes, call + 1).flatten(method), strict=True
            )
            inputs = [
                x.new_empty(ABSENT) if spec.optional and spec.name in absent else in_layout(spec, x)
                for spec, x in given
            ]
            shapes = [each.shape for each in inputs]
            variant = next(x for x in variants_of(method, signature) if x.takes(method, shapes))
            expected = eager(method, inputs)
            history.append((method, inputs))
            try:
                with torch.no_grad():
                    new_state, outputs = graph.methods[variant.name](
                        weights, inputs, _CheckingInterpreter
                    )
            except (RuntimeError, IndexError, ZeroDivisionError) as error:
                return name, variant, f"at {sizes}, where it raises {error!r}".partition("\\n")[0]
            weights |= new_state
            triples = zip(variant.outputs, outputs, expected, strict=True)
            for index, (spec, got, want) in enumerate(triples):
                exact, tolerances = Expected.of(spec.name, want), Tolerances(graph.precision)
                problem = mismatch(got, exact, tolerances)
                if problem and model.spec.measures_rounding:
                    moved = Expected.of(spec.name, _with_rounding(eager, history)[index])
                    problem = mismatch(got, with_rounding_error(exact, [moved]), tolerances)
                if problem := _shape_mismatch(want, spec, sizes) or problem:
                    place = f"on call {call + 1} at {sizes}, in output '{spec.name}'"
                    return name, variant, f"{place}: {problem}"
        return None

    def check(sizes: cuts.Sizes, absent: Collection[str]) -> tuple[str, Variant, str] | None:
        found = compare(sizes, absent)
        eager.reset()
        return found

    for sizes, absent in _calls_to_check(model, signature, graph):
        if found := check(sizes, absent):
            name, variant, problem = found
            traced = sizes | guards.tracing_sizes(signature.methods[name].inputs, variant.dims)
            cut = cuts.find(lambda x: not check(x, absent), sizes, traced, variant.dims)  # noqa: B023
            message = (
                f"the graph of '{name}' differs from eager PyTorch {problem}\n"
                "Tracing cannot follow state outside of registered buffers, or Python's random "
                "numbers. Register such state with register_buffer."
            )
            return Mismatch(name, variant.name, cuts.RangeError(message, cut))
    return None


def _with_rounding(
    eager: Eager, calls: Sequence[tuple[MethodSignature, Sequence[torch.Tensor]]]
) -> list[torch.Tensor]:
    """Returns the last call's outputs with simulated rounding, and leaves the exact state."""
    eager.reset()
    with SimulatedRounding(seed=0):
        *_, outputs = (eager(*call) for call in calls)
    eager.reset()
    for call in calls:
        eager(*call)
    return outputs


def _calls_to_check(
    model: UserModel, signature: Signature, graph: Graph
) -> list[tuple[dict[str, int], tuple[str, ...]]]:
    """Returns sizes and absent inputs: each variant's smallest, and those where a length may be 1.

    Tracing assumes that no length is.
    """
    usual = {name: min(dim.min + 1, dim.max) for name, dim in model.spec.dims.items()}
    calls = {}
    for method in signature.methods.values():
        for variant in variants_of(method, signature):
            smallest = {name: dim.min for name, dim in variant.dims.items()}
            larger = {name: min(dim.min + 1, dim.max) for name, dim in variant.dims.items()}
            typical = {name: dim.typical for name, dim in variant.dims.items()}
            alone = [x | {name: size} for name, size in smallest.items() for x in (larger, typical)]
            specs, dims = derived_axes.as_dims(variant.as_method(method).inputs, variant.dims)
            ones = guards.sizes_with_length_one(
                graph.methods[variant.name].program.graph_module, specs, dims
            )
            for sizes in (
                smallest,
                *alone,
                *(larger | x for x in ones if x.keys() <= larger.keys()),
            ):
                calls[str(usual | sizes), variant.absent] = usual | sizes, variant.absent
    return list(calls.values())


class _CheckingInterpreter(Interpreter):
    """Rejects operators whose traced strides or bounds differ from eager's. Compilers use those."""

    def run_node(self, node: torch.fx.Node) -> Any:
        if node.target is torch.ops.aten.as_strided.default:
            source = node.all_input_nodes[0]
            real = self.env[source]
            traced = [x if isinstance(x, int) else x.node.hint for x in source.meta["val"].stride()]
            axes = [axis for axis, length in enumerate(real.shape) if length > 1]
            if None not in traced and (
                sorted(axes, key=traced.__getitem__) != sorted(axes, key=real.stride)
            ):
                raise ExportError(
                    "as_strided reads a tensor that tracing lays out differently from eager "
                    "PyTorch. Call clone(memory_format=torch.contiguous_format) on it first."
                )
        if node.target is torch.ops.aten.masked_select.default:
            values, mask = (node.all_input_nodes[n].meta["val"].shape for n in (0, -1))
            lengths = itertools.zip_longest(reversed(values), reversed(mask), fillvalue=1)
            if any(str(own) == "1" != str(other) for own, other in lengths):
                raise ExportError(
                    "masked_select broadcasts its input, and tracing then bounds the result's "
                    "length too low. Expand the input to the mask's shape first."
                )
        return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is not torch.ops.higher_order.cond:
            return super().call_function(target, args, kwargs)
        is_true, *branches, operands = args
        taken, other = branches if is_true else reversed(branches)
        # The other branch is checked too, though it may fail on these inputs.
        with contextlib.suppress(IndexError, RuntimeError):
            other(*operands)
        return taken(*operands)


def _shape_mismatch(output: torch.Tensor, spec: TensorSpec, sizes: Mapping[str, int]) -> str | None:
    """Describes how eager's shape differs from the traced one, as after squeeze() at size 1."""
    axes = zip(output.shape, spec.shape, strict=False)
    known = [length for length, axis in axes if not isinstance(axis, UnknownAxis)]
    if output.dim() == len(spec.shape) and known == spec.shape_at(sizes):
        return None
    return f"shape was traced as {spec.shape_text()}, expected {list(output.shape)}"


def _reject_randomness(method: str, program: torch.export.ExportedProgram) -> None:
    for node in all_nodes(program.graph_module):
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            bound = node.normalized_arguments(
                program.graph_module, normalize_to_only_use_kwargs=True
            )
            given = bound.kwargs if bound else {}
            # Dropout, attention and recurrent layers carry the tag even when they draw nothing.
            if all(given.get(flag, True) for flag in ("train", "training", "dropout", "dropout_p")):
                raise ExportError(
                    f"'{method}' draws random numbers in {node.target}, even in eval mode, so two "
                    "runs differ. Pass training=self.training to dropout, or make the noise an "
                    "input."
                )
