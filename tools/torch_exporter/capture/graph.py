"""The captured graph, which knows its weights' names and shapes but not their values."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx.operator_schemas import normalize_function
from torch.utils import _pytree as pytree

from torch_artifacts.signature import Axis, TensorSpec, dtype_name


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    dtype: str
    shape: list[int]
    strides: list[int]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "WeightSpec":
        """Returns the tensor's spec, with the dense strides that its views were traced for."""
        strides = torch.empty_like(tensor, device="meta").stride()
        return cls(dtype_name(tensor.dtype), list(tensor.shape), list(strides))

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=getattr(torch, self.dtype))

    def channels_last(self) -> "WeightSpec":
        example = torch.empty(self.shape, device="meta", memory_format=torch.channels_last)
        return dataclasses.replace(self, strides=list(example.stride()))


class Interpreter(torch.fx.Interpreter):
    """An FX interpreter whose overrides also apply inside branches and the bodies of loops."""

    is_branch = False

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        module = super().get_attr(target, args, kwargs)  # Only subgraphs are attributes.

        def run(*operands: Any) -> Any:
            branch = type(self)(module)
            branch.is_branch = True
            results = branch.run(*operands, enable_io_processing=False)
            # The test of a `while_loop` returns one value, and not a tuple.
            is_single = isinstance(module.graph.output_node().args[0], torch.fx.Node)
            leaves = pytree.tree_leaves(results)
            return leaves[0] if is_single and len(leaves) == 1 else tuple(leaves)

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
    # Returns a new, unchanged copy of a method. Only a graph that was read from JSON has this.
    copy_of: Callable[[str], MethodGraph] | None = None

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


def all_nodes(module: torch.fx.GraphModule) -> list[torch.fx.Node]:
    """Returns the module's nodes, including those in branches and loops."""
    graphs = (each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule))
    return [node for graph in graphs for node in graph.nodes]


def dynamic_axes(graph: torch.fx.Graph, specs: Sequence[TensorSpec]) -> Iterator[tuple[Axis, Any]]:
    """Yields each axis that follows a dim, and its traced length. `specs` are the last inputs."""
    placeholders = graph.find_nodes(op="placeholder")
    for spec, node in zip(specs, placeholders[len(placeholders) - len(specs) :], strict=True):
        axes = zip(spec.shape, node.meta["val"].shape, strict=True)
        yield from ((axis, length) for axis, length in axes if isinstance(axis, Axis))


def named_arguments(node: Any) -> dict[str, Any]:
    """Returns an operator's arguments by name, with the defaults filled in."""
    bound = normalize_function(node.target, node.args, node.kwargs, None, None, True)
    assert bound
    return bound.kwargs


def submodule_of(node: torch.fx.Node) -> str:
    """Returns the path of the model's submodule that a node comes from, or "" for the root."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return str(paths[-1].partition(".")[2]) if paths else ""
