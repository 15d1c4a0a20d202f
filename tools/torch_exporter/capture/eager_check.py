"""Compares the captured graph with eager PyTorch, to catch what tracing silently leaves out."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

import torch

from torch_artifacts.signature import Signature, TensorSpec, UnknownAxis
from torch_artifacts.tensors import in_layout
from torch_artifacts.testing.cases import Expected
from torch_artifacts.testing.compare import Tolerances, mismatch
from torch_exporter.capture import guards
from torch_exporter.capture.graph import Graph, Interpreter, all_nodes
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.model.eager import Eager
from torch_exporter.model.user_model import UserModel

_ROUNDS = 2  # State that the first round of calls leaves behind shows in the second.


def check_against_eager(
    model: UserModel, signature: Signature, graph: Graph, tensors: Mapping[str, torch.Tensor]
) -> None:
    """Raises ExportError if the graph is random, or if its outputs differ from eager's."""
    for name, method_graph in graph.methods.items():
        _reject_randomness(name, method_graph.program)

    eager = Eager(model, signature)
    for sizes in _sizes_to_check(model, signature, graph):
        weights = {**tensors, **{spec.name: tensors[spec.name].clone() for spec in signature.state}}
        for call, (name, method) in itertools.product(range(_ROUNDS), signature.methods.items()):
            _, given = model.inputs(name, sizes, call + 1).describe(getattr(model.module, name))
            inputs = [in_layout(*pair) for pair in zip(method.inputs, given.values(), strict=True)]
            expected = eager(method, inputs)
            with while_doing(f"running the graph of '{name}' at {sizes}"), torch.no_grad():
                new_state, outputs = graph.methods[name](weights, inputs, _CheckingInterpreter)
            weights |= new_state
            for spec, got, want in zip(method.outputs, outputs, expected, strict=True):
                problem = _shape_mismatch(want, spec, sizes) or mismatch(
                    got, Expected.of(spec.name, want), Tolerances(graph.precision)
                )
                if problem:
                    raise ExportError(
                        f"the graph of '{name}' differs from eager PyTorch on call {call + 1} "
                        f"at {sizes}, in output '{spec.name}': {problem}\n"
                        "Tracing cannot follow state outside of registered buffers, Python's "
                        "random numbers, or a branch on a size of 1. Register such state with "
                        "register_buffer; remove such a branch, or start the dim at 2."
                    )
        eager.reset()


def _sizes_to_check(model: UserModel, signature: Signature, graph: Graph) -> list[dict[str, int]]:
    """Returns the sizes at which an axis may have length 1, which tracing assumes none has."""
    smallest = model.smallest_sizes
    larger = {name: min(dim.min + 1, dim.max) for name, dim in model.spec.dims.items()}
    alone = [larger | {name: size} for name, size in smallest.items()] if len(smallest) > 1 else []
    with_ones = (
        larger | sizes
        for name, method in signature.methods.items()
        for sizes in guards.sizes_with_length_one(
            graph.methods[name].program.graph_module, method.inputs, signature.dims
        )
    )
    return list({str(each): each for each in (smallest, *alone, *with_ones)}.values())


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
