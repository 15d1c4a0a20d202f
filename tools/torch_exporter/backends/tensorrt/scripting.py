"""Joins engines and torch parts in one TorchScript module, which Python and C++ both load."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, Optional

import torch
from torch.utils import _pytree as pytree

from torch_exporter.backends.tensorrt import torch_trt
from torch_exporter.backends.tensorrt.engines import Engine, example_values
from torch_exporter.errors import ExportError
from torch_exporter.lowering.provenance import origin_of
from torch_exporter.lowering.strides import reads_hidden_strides

aten = torch.ops.aten
_TORCHSCRIPT_EQUIVALENTS: dict[Any, Any] = {
    aten.sym_size.int: aten.size,
    aten.sym_numel.default: aten.numel,
    # Strides on a GPU, or after an engine, need not be those of tracing.
    aten.view.default: aten.reshape,
    aten._unsafe_view.default: aten.reshape,
    aten._local_scalar_dense.default: aten.item,
    torch.sym_float: aten.Float,
    torch.sym_int: aten.Int,
    torch.sym_max: torch.ops.prim.max,
    torch.sym_min: torch.ops.prim.min,
}
_CHECKED_WHEN_TRACING = (aten._assert_tensor_metadata, aten.sym_constrain_range_for_size)
_ROW_MAJOR = 0  # torch.contiguous_format, as TorchScript knows it.
_ANCHOR = "anchor"  # An empty buffer. Loading moves it, and so tells the code its device.


class EngineCall(torch.nn.Module):
    """Holds an engine's bytes and deserializes them on load, since that needs a GPU."""

    fields: list[str]
    engine: Optional[torch.classes.tensorrt.Engine]  # type: ignore[name-defined]  # noqa: UP045

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        fields: list[Any] = list(engine.fields)
        fields[torch_trt.PLAN_FIELD] = engine.plan
        self.fields, self.engine = fields, None

    @torch.jit.export
    def __getstate__(self) -> list[str]:
        return self.fields

    @torch.jit.export
    def __setstate__(self, fields: list[str]) -> None:
        self.training = False
        self.engine = torch.classes.tensorrt.Engine(fields)
        self.fields = fields

    def forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        engine = self.engine
        assert engine is not None
        outputs: list[torch.Tensor] = torch.ops.tensorrt.execute_engine(inputs, engine)
        return outputs


class _IndexCheck(torch.nn.Module):
    def forward(self, has_bad_index: torch.Tensor) -> None:
        if bool(has_bad_index):
            raise IndexError("an index is out of range")


class _Branch(torch.nn.Module):
    def __init__(self, first: torch.nn.Module, second: torch.nn.Module) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, test: list[torch.Tensor], operands: list[torch.Tensor]) -> list[torch.Tensor]:
        results: list[torch.Tensor] = (
            self.first(operands) if bool(test[0]) else self.second(operands)
        )
        return results


class _Loop(torch.nn.Module):
    def __init__(self, test: torch.nn.Module, body: torch.nn.Module) -> None:
        super().__init__()
        self.test, self.body = test, body

    def forward(
        self, carried: list[torch.Tensor], operands: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        while bool(self.test(carried + operands)[0]):
            carried = self.body(carried + operands)
        return carried


_CONTROL_FLOW = {torch.ops.higher_order.cond: _Branch, torch.ops.higher_order.while_loop: _Loop}


def method_module(
    split: torch.fx.GraphModule, engines: Mapping[str, torch.nn.Module], flags_bad_index: bool
) -> torch.fx.GraphModule:
    """Returns one graph that inlines the torch parts, and calls `engines` for the other parts."""
    graph, root = torch.fx.Graph(), torch.nn.Module()
    root.register_buffer(_ANCHOR, torch.empty(0))
    device = graph.call_function(torch.ops.prim.device, (graph.get_attr(_ANCHOR),))

    unaliased: set[torch.fx.Node] = set()  # Outputs of engines, which share no memory.

    def inline(module: Any, arguments: Sequence[Any]) -> Any:
        known = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in module.graph.nodes:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
            if node.op == "get_attr" and not torch.is_tensor(
                subgraph := operator.attrgetter(node.target)(module)
            ):
                known[node] = method_module(subgraph, {}, False)
            elif node.target in _CONTROL_FLOW:
                known[node] = control_flow(node, args)
            elif node.op == "get_attr":
                name = f"weight{len(list(root.buffers(recurse=False)))}"
                root.register_buffer(name, operator.attrgetter(node.target)(module).detach())
                known[node] = graph.get_attr(name)
            elif node.op == "call_module" and node.target in engines:
                known[node] = call_engine(node.target, module.get_submodule(node.target), args)
            elif node.op == "call_module":
                known[node] = inline(module.get_submodule(node.target), args)
            elif node.op == "call_function":
                if reads_hidden_strides(node):
                    raise ExportError(
                        f"{origin_of(node)} reads a tensor by its strides, "
                        "which engines do not keep. Give it a contiguous copy."
                    )
                if node.target is aten.as_strided.default:
                    args = (_contiguous_copy(graph, args[0]), *args[1:])
                known[node] = call(node.target, args, kwargs)
        return args[0]

    def boxed(value: Any, node: Any) -> Any:
        """Returns a number as a tensor, since TorchScript's lists hold one type."""
        example = node.meta.get("val") if isinstance(node, torch.fx.Node) else node
        if example is None or isinstance(example, torch.Tensor):
            return value
        dtype = torch.float64 if isinstance(example, float | torch.SymFloat) else torch.int64
        number = value if dtype is torch.float64 else graph.call_function(aten.Int, (value,))
        return graph.call_function(aten.full, ([1], number), {"dtype": dtype})

    def unboxed(value: Any, example: Any) -> Any:
        if isinstance(example, torch.Tensor):
            return value
        return graph.call_function(
            aten.Float if isinstance(example, float | torch.SymFloat) else aten.Int, (value,)
        )

    def control_flow(node: Any, args: Any) -> Any:
        subgraphs = [each for each in args if isinstance(each, torch.nn.Module)]
        root.add_module(
            name := f"control_flow{len(list(root.children()))}",
            _CONTROL_FLOW[node.target](*subgraphs),
        )
        pairs = (
            map(pytree.tree_leaves, x)
            for x in zip(args, node.args, strict=True)
            if x[0] not in subgraphs
        )
        called = graph.call_module(name, tuple(list(map(boxed, *pair)) for pair in pairs))
        results = enumerate(node.meta["val"])
        return [unboxed(graph.call_function(operator.getitem, (called, n)), x) for n, x in results]

    def call(target: Any, args: Any, kwargs: Any) -> Any:
        if target is operator.getitem and isinstance(args[0], Sequence):
            return args[0][args[1]]
        target = _TORCHSCRIPT_EQUIVALENTS.get(target) or getattr(target, "overloadpacket", target)
        if target in _CHECKED_WHEN_TRACING:
            return None
        args, kwargs = pytree.tree_map_only(torch.device, lambda _: device, (args, dict(kwargs)))
        return graph.call_function(target, tuple(args), kwargs)

    def call_engine(name: str, part: Any, args: Any) -> Any:
        """Adds a call of an engine. Symbolic sizes go in and out as tensors."""
        example_inputs, example_outputs = example_values(part)
        as_tensor: dict[str, Any] = {"dtype": torch.int64, "device": device}
        inputs = [
            (each if _has_zero_offset(example) else _contiguous_copy(graph, each))
            if isinstance(example, torch.Tensor)
            else graph.call_function(aten.full, ([1], each), as_tensor)
            for each, example in zip(args, example_inputs, strict=True)
        ]
        root.add_module(attribute := f"engine{list(engines).index(name)}", engines[name])
        called, outputs = graph.call_module(attribute, (inputs,)), []
        for number, example in enumerate(example_outputs):
            output = graph.call_function(operator.getitem, (called, number))
            is_size = not isinstance(example, torch.Tensor)
            unaliased.add(output)
            outputs.append(graph.call_function(aten.Int, (output,)) if is_size else output)
        return outputs if isinstance(part.graph.output_node().args[0], Sequence) else outputs[0]

    with graph.inserting_before(next(iter(graph.nodes))):
        arguments = graph.placeholder("arguments", list[torch.Tensor])
    inputs = [
        unboxed(
            graph.call_function(operator.getitem, (arguments, n)), x.meta.get("val", torch.empty(0))
        )
        for n, x in enumerate(split.graph.find_nodes(op="placeholder"))
    ]
    results, owned = pytree.tree_leaves(inline(split, inputs)), []
    if flags_bad_index:
        root.add_module("index_check", _IndexCheck())
        graph.call_module("index_check", (results.pop(),))
    for value, node in zip(
        results, pytree.tree_leaves(split.graph.output_node().args), strict=False
    ):
        result = boxed(value, node)
        # A result from torch could be a view of a weight, an input, state or another result.
        owned.append(result if result in unaliased else graph.call_function(aten.clone, (result,)))
        unaliased.discard(result)
    graph.output(owned, list[torch.Tensor])
    return torch.fx.GraphModule(root, graph)


def _has_zero_offset(example: torch.Tensor) -> bool:
    """Whether the tensor starts its storage. If not, it may lack the alignment TensorRT needs."""
    return isinstance(offset := example.storage_offset(), int) and offset == 0


def _contiguous_copy(graph: torch.fx.Graph, tensor: Any) -> torch.fx.Node:
    return graph.call_function(aten.clone, (tensor,), {"memory_format": _ROW_MAJOR})


def script(methods: Sequence[torch.fx.GraphModule]) -> torch.jit.ScriptModule:
    """Returns a module whose children `method0`, ... each take a list of state and inputs."""
    whole = torch.nn.Module()
    for number, method in enumerate(methods):
        whole.add_module(f"method{number}", method)
    scripted: torch.jit.ScriptModule = torch.jit.script(whole.eval())
    return scripted
