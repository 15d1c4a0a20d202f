"""The captured graph, which knows its weights' names and shapes but not their values."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    dtype: str
    shape: list[int]
    strides: list[int]

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=getattr(torch, self.dtype))

    def channels_last(self) -> "WeightSpec":
        example = torch.empty(self.shape, device="meta", memory_format=torch.channels_last)
        return dataclasses.replace(self, strides=list(example.stride()))


class Interpreter(torch.fx.Interpreter):
    """Runs the branches of a `torch.cond` as it runs the graph around them."""

    is_branch = False

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        module = super().get_attr(target, args, kwargs)  # A branch, since tensors are inputs.

        def run(*operands: Any) -> tuple[Any, ...]:
            branch = type(self)(module)
            branch.is_branch = True
            return tuple(branch.run(*operands, enable_io_processing=False))

        return run


@dataclasses.dataclass(frozen=True)
class MethodGraph:
    """A pure function from `reads` and the inputs to the new values of `writes` and the outputs."""

    program: torch.export.ExportedProgram
    reads: Sequence[str | None]  # Weights and state. None stands for one that is never used.
    writes: Sequence[str]

    def __call__(
        self,
        tensors: Mapping[str, torch.Tensor],
        inputs: Sequence[torch.Tensor],
        interpreter: type[torch.fx.Interpreter] = torch.fx.Interpreter,
    ) -> tuple[dict[str, torch.Tensor], list[torch.Tensor]]:
        """The new state, and the outputs."""
        held = [tensors[name] if name else None for name in self.reads]
        results = interpreter(self.program.graph_module).run(
            *held, *inputs, enable_io_processing=False
        )
        return dict(zip(self.writes, results, strict=False)), list(results[len(self.writes) :])


@dataclasses.dataclass(frozen=True)
class Graph:
    methods: Mapping[str, MethodGraph]
    weights: Mapping[str, WeightSpec]  # The initial state is among them.
    precision: str  # The coarsest float type that any operator gives.

    def uses_of_constants(self) -> dict[str, list[tuple[torch.fx.Node, torch.fx.Node]]]:
        """For each weight that is read and never written: its placeholders, each with a user."""
        written = {name for method in self.methods.values() for name in method.writes}
        uses: dict[str, list[tuple[torch.fx.Node, torch.fx.Node]]] = {}
        for method in self.methods.values():
            placeholders = method.program.graph.find_nodes(op="placeholder")
            for name, weight in zip(method.reads, placeholders, strict=False):
                if name and name not in written and weight.users:
                    uses.setdefault(name, []).extend((weight, user) for user in weight.users)
        return uses


def submodule_of(node: torch.fx.Node) -> str:
    """Where in the model a node of the graph comes from."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return str(paths[-1].partition(".")[2]) if paths else ""
