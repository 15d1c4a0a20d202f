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
        """Returns an uninitialized tensor with this dtype, shape and strides."""
        return torch.empty_strided(self.shape, self.strides, dtype=getattr(torch, self.dtype))

    def channels_last(self) -> "WeightSpec":
        example = torch.empty(self.shape, device="meta", memory_format=torch.channels_last)
        return dataclasses.replace(self, strides=list(example.stride()))


class Interpreter(torch.fx.Interpreter):
    """An FX interpreter whose overrides also apply inside the branches of a `torch.cond`."""

    is_branch = False

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        module = super().get_attr(target, args, kwargs)  # Only branches are attributes.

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
        """Runs the graph, and returns the new state and the outputs."""
        weights = [tensors[name] if name else None for name in self.reads]
        results = interpreter(self.program.graph_module).run(
            *weights, *inputs, enable_io_processing=False
        )
        return dict(zip(self.writes, results, strict=False)), list(results[len(self.writes) :])


@dataclasses.dataclass(frozen=True)
class Graph:
    methods: Mapping[str, MethodGraph]
    weights: Mapping[str, WeightSpec]  # The initial state is among them.
    precision: str  # The least precise float dtype that any operator returns.

    def uses_of_constants(self) -> dict[str, list[tuple[torch.fx.Node, torch.fx.Node]]]:
        """Returns the (placeholder, user) pairs of each weight that no method writes."""
        written = {name for method in self.methods.values() for name in method.writes}
        uses: dict[str, list[tuple[torch.fx.Node, torch.fx.Node]]] = {}
        for method in self.methods.values():
            placeholders = method.program.graph.find_nodes(op="placeholder")
            for name, weight in zip(method.reads, placeholders, strict=False):
                if name and name not in written and weight.users:
                    uses.setdefault(name, []).extend((weight, user) for user in weight.users)
        return uses


def all_nodes(program: torch.export.ExportedProgram) -> list[torch.fx.Node]:
    """Returns the program's nodes, including those in the branches of a `torch.cond`."""
    return [node for module in program.graph_module.modules() for node in module.graph.nodes]


def submodule_of(node: torch.fx.Node) -> str:
    """Returns the path of the model's submodule that a node comes from, or "" for the root."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return str(paths[-1].partition(".")[2]) if paths else ""
