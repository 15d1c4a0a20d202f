"""Writes the graph as the source of a plain module, in which only methods keep their names.

A pickled GraphModule would be traced again on load, which breaks branches and state.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from torch_artifacts.signature import MethodSignature, Signature, TensorSpec
from torch_exporter.backends.package.optimizations import owns_memory
from torch_exporter.capture import graph_source
from torch_exporter.capture.graph import Graph
from torch_exporter.lowering.method_export import memory_format

_CLASS = """\
class Model(torch.nn.Module):
    def __init__(self, weights, state):
        super().__init__()
        for name, value in weights.items():
            self.register_parameter(name, torch.nn.Parameter(value, requires_grad=False))
        for name, value in state.items():
            self.register_buffer(name, value)
"""


@dataclasses.dataclass(frozen=True)
class Flattened:
    text: str
    weights: Mapping[str, str]  # The graph's name for each attribute.
    state: Mapping[str, str]


def flatten(
    graph: Graph,
    signature: Signature,
    method_names: Mapping[str, str],
    mutated: Mapping[str, Sequence[str]],
) -> Flattened:
    """Returns a module's source. Each method takes flat tensors, and returns one or a tuple.

    `mutated` lists the state that each method's graph updates in place.
    """
    state = {spec.name: f"s{index}" for index, spec in enumerate(signature.state)}
    read = (name for method in signature.methods for name in graph.methods[method].reads if name)
    used = dict.fromkeys(name for name in read if name not in state)
    weights = {name: f"w{index}" for index, name in enumerate(used)}
    functions: list[str] = []
    methods = [
        _method(
            graph, method, method_names[name], weights | state, functions, mutated.get(name, ())
        )
        for name, method in signature.methods.items()
    ]
    return Flattened(
        "\n\n".join([graph_source.IMPORTS, *functions, "\n".join([_CLASS, *methods])]),
        *({attribute: name for name, attribute in each.items()} for each in (weights, state)),
    )


def _method(
    graph: Graph,
    method: MethodSignature,
    name: str,
    attributes: Mapping[str, str],
    functions: list[str],
    mutated: Sequence[str],
) -> str:
    method_graph = graph.methods[method.name]
    inputs = [f"x{index}" for index in range(len(method.inputs))]
    used = [f"self.{attributes[each]}" if each else "None" for each in method_graph.reads]
    function = graph_source.add_function(method_graph.program.graph_module, functions)
    written = len(method_graph.writes)
    (results,) = method_graph.program.graph.output_node().args
    assert isinstance(results, Sequence)
    outputs = [
        _unaliased_result(results, n, spec) for n, spec in enumerate(method.outputs, written)
    ]
    lines = [f"results = {function}({', '.join(used + inputs)})"]
    lines += [
        f"self.{attributes[each]} = torch.empty_like(self.{attributes[each]}).copy_(results[{n}])"
        for n, each in enumerate(method_graph.writes)
        if each not in mutated
    ]
    lines.append(f"return {', '.join(outputs)}")
    body = "".join(f"        {line}\n" for line in lines)
    return f"    def {name}({', '.join(['self', *inputs])}):\n{body}"


def _unaliased_result(results: Sequence[object], index: int, spec: TensorSpec) -> str:
    """Returns source for an output, which is cloned if it may alias anything else."""
    is_alone = owns_memory(results[index]) and results.count(results[index]) == 1
    # contiguous() would leave an image of one pixel or one channel with channels_last strides.
    method = "contiguous" if is_alone and len(spec.shape) != 4 else "clone"
    return f"results[{index}].{method}(memory_format={memory_format(spec)})"
