"""Runs the captured graph beside eager, to catch what tracing silently leaves out."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

import torch

from torch_artifacts.arguments import in_layout
from torch_artifacts.signature import Signature, TensorSpec
from torch_artifacts.testing.cases import Expected
from torch_artifacts.testing.compare import Tolerances, mismatch
from torch_exporter.capture import guards
from torch_exporter.capture.graph import Graph, Interpreter
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.model.eager import Eager
from torch_exporter.model.user_model import UserModel

_ROUNDS = 2  # What the first round leaves behind shows in the second.


def check_against_eager(
    model: UserModel, signature: Signature, graph: Graph, tensors: Mapping[str, torch.Tensor]
) -> None:
    """Uses each dim at its smallest, since tracing assumes without a word that no size is 1."""
    for name, method_graph in graph.methods.items():
        _refuse_randomness(name, method_graph.program)

    eager = Eager(model, signature)
    smallest = {name: dim.min for name, dim in model.spec.dims.items()}
    larger = {name: min(dim.min + 1, dim.max) for name, dim in model.spec.dims.items()}
    alone = [larger | {name: size} for name, size in smallest.items()] if len(smallest) > 1 else []
    with_ones = (
        larger | sizes
        for name, method in signature.methods.items()
        for sizes in guards.sizes_with_length_one(
            graph.methods[name].program.graph_module, method.inputs, signature.dims
        )
    )
    for sizes in {str(each): each for each in (smallest, *alone, *with_ones)}.values():
        _compare(model, eager, signature, graph, tensors, sizes)
        eager.reset()


def _compare(
    model: UserModel,
    eager: Eager,
    signature: Signature,
    graph: Graph,
    tensors: Mapping[str, torch.Tensor],
    sizes: Mapping[str, int],
) -> None:
    held = {**tensors, **{spec.name: tensors[spec.name].clone() for spec in signature.state}}
    for call_number in range(1, _ROUNDS + 1):
        for name, method in signature.methods.items():
            arguments = model.inputs(name, sizes, call_number)
            inputs = list(arguments.describe(getattr(model.module, name))[1].values())
            inputs = [
                in_layout(spec, each) for spec, each in zip(method.inputs, inputs, strict=True)
            ]
            wanted = eager(method, inputs)
            with while_doing(f"running the graph of '{name}' at {sizes}"), torch.no_grad():
                new_state, outputs = graph.methods[name](held, inputs, _CheckingLayouts)
            held |= new_state
            for spec, got, want in zip(method.outputs, outputs, wanted, strict=True):
                problem = _breaks_signature(want, spec, sizes) or mismatch(
                    got, Expected.of(spec.name, want), Tolerances(graph.precision)
                )
                if problem:
                    raise ExportError(
                        f"the graph of '{name}' differs from eager PyTorch on call {call_number} "
                        f"at {sizes}, in output '{spec.name}': {problem}\n"
                        "Tracing cannot follow state outside of registered buffers, Python's "
                        "random numbers, or a branch on a size of 1. Register such state with "
                        "register_buffer; remove such a branch, or start the dim at 2."
                    )


class _CheckingLayouts(Interpreter):
    """Compilers follow the traced strides, which after an axis of length 1 may not be eager's."""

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
                    "as_strided reads a tensor that tracing lays out otherwise than eager PyTorch "
                    "does. Call clone(memory_format=torch.contiguous_format) on it first."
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
        # Other inputs will take the other branch, though these may not suit it.
        with contextlib.suppress(IndexError, RuntimeError):
            other(*operands)
        return taken(*operands)


def _breaks_signature(
    output: torch.Tensor, spec: TensorSpec, sizes: Mapping[str, int]
) -> str | None:
    """The graph's own squeeze() adapts to a size of 1, but compiled code will not."""
    known = [
        length for length, axis in zip(output.shape, spec.shape, strict=False) if axis is not None
    ]
    if output.dim() == len(spec.shape) and known == spec.shape_at(sizes):
        return None
    return f"shape was traced as {spec.shape_text()}, expected {list(output.shape)}"


def _refuse_randomness(method: str, program: torch.export.ExportedProgram) -> None:
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                settings = node.normalized_arguments(module, normalize_to_only_use_kwargs=True)
                given = settings.kwargs if settings else {}
                # Dropout, attention and recurrent layers carry the tag even when they draw nothing.
                switches = ("train", "training", "dropout", "dropout_p")
                if all(given.get(switch, True) for switch in switches):
                    raise ExportError(
                        f"'{method}' draws random numbers in {node.target}, even in eval mode, so "
                        "two runs differ. Pass training=self.training to dropout, or make the "
                        "noise an input."
                    )
