"""Post-training quantization to int8, in the form that XNNPACK runs."""

import contextlib
from collections.abc import Mapping
from unittest import mock

import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer_utils
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch.fx import Node
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from torch_exporter.backends import CompileRequest, keep_float
from torch_exporter.backends.executorch import attention, rewrites, tracing
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.lowering import method_export
from torch_exporter.lowering.provenance import origin_of

_aten = torch.ops.aten
_SCALAR_OVERLOADS = {_aten.add.Tensor: _aten.add.Scalar, _aten.mul.Tensor: _aten.mul.Scalar}
_MASK_VALUE = -1e4  # The least negative value that is commonly used in additive masks.


class _MaskFinder(torch.fx.Interpreter):
    def __init__(self, module: torch.fx.GraphModule) -> None:
        super().__init__(module)
        self.masks: set[str] = set()

    def run_node(self, node: Node) -> object:
        value = super().run_node(node)
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        if is_float and (value <= _MASK_VALUE).any():
            self.masks.add(node.name)
        return value


class _Flat(torch.nn.Module):
    """Wraps a module so that it takes `*tensors`, as export_flat expects."""

    def __init__(self, quantized: torch.nn.Module) -> None:
        super().__init__()
        self.quantized = quantized

    def forward(self, *tensors: torch.Tensor) -> object:
        return self.quantized(*tensors)


def to_int8(
    request: CompileRequest, weights: Mapping[str, torch.Tensor]
) -> dict[str, torch.nn.Module]:
    """Returns each method with int8 weights.

    With calibration data, each activation gets a fixed range. The data need not fit a narrower
    signature than the model's. Without any, XNNPACK finds the ranges in each call.
    """
    is_dynamic = not request.calibration
    graph, signature = request.graph, request.signature if is_dynamic else request.model_signature
    # Observers find the weights' ranges only when a method runs, so each must run at least once.
    cases = request.examples if is_dynamic else request.calibration
    table = rewrites.WITH_XNNPACK if is_dynamic else rewrites.CALIBRATED
    # Attention is kept as one operator, so that the quantizer leaves it in float.
    tracer, observed = tracing.interpreter_for(table, keep_attention=True), {}
    for name in signature.methods:
        with while_doing(f"preparing '{name}' for quantization"):
            module = method_export.module_for(graph, signature, name, weights, interpreter=tracer)
            program = method_export.export(module, signature, name)
            samples = (call for case in cases for call in case.calls)
            sample = next((call.inputs for call in samples if call.method == name), None)
            state_values = [weights[each] for each in signature.methods[name].state]
            arguments = None if sample is None else [*state_values, *sample.values()]
            observed[name] = _with_observers(program, arguments, request)

    uncalibrated = set(request.signature.methods)
    with while_doing("calibrating"), torch.no_grad():
        for case in cases:
            state = {spec.name: weights[spec.name] for spec in signature.state}
            for call in case.calls:
                assert call.inputs is not None
                method = signature.methods[call.method]
                inputs = [call.inputs[spec.name] for spec in method.inputs]
                results = observed[call.method](*(state[each] for each in method.state), *inputs)
                state |= zip(method.state, results[len(method.outputs) :], strict=True)
                uncalibrated.discard(call.method)
    if uncalibrated:
        raise ExportError(f"`calibration` yields no data for {', '.join(sorted(uncalibrated))}.")

    with while_doing("quantization"):
        converted = {name: convert_pt2e(observed[name]) for name in request.signature.methods}
    nodes = (node for module in converted.values() for node in module.graph.nodes)
    is_quantized = any("quantized_decomposed" in str(node.target) for node in nodes)
    if not is_quantized and not request.is_for_debugging:
        advice = " It takes more of them if the model has `calibration`." if is_dynamic else ""
        raise ExportError(f"`quantize`: XNNPACK can quantize no operator of this model.{advice}")
    for module in converted.values():
        for node in module.graph.find_nodes(op="call_function", target=attention.OPERATOR):
            node.target = attention.attend
        module.recompile()
    return {name: _Flat(module) for name, module in converted.items()}


def _with_observers(
    program: torch.export.ExportedProgram,
    sample: list[torch.Tensor] | None,
    request: CompileRequest,
) -> torch.nn.Module:
    """Inserts observers, except on integers and on masks, whose range would ruin the scale."""
    module, is_dynamic = program.module(check_guards=False), not request.calibration
    for node in module.graph.nodes:
        has_scalar = node.target in _SCALAR_OVERLOADS and not isinstance(node.args[1], Node)
        if has_scalar and node.meta["val"].dtype != torch.float32:
            # The quantizer would make the number a float32 tensor, and with it the result.
            node.target = _SCALAR_OVERLOADS[node.target]
    module.recompile()
    finder = _MaskFinder(module)
    if sample is not None:
        finder.run(*sample, enable_io_processing=False)
    quantizer = XNNPACKQuantizer().set_global(
        get_symmetric_quantization_config(is_per_channel=True, is_dynamic=is_dynamic)
    )
    quantizer.set_filter_function(
        lambda node: (
            finder.masks.isdisjoint(each.name for each in (node, *node.all_input_nodes))
            and not keep_float.applies_to(request.settings, origin_of(node).submodule)
        )
    )
    # It leaves a convolution before a ReLU to a fused pattern, which takes only fixed ranges.
    unfused = mock.patch.object(xnnpack_quantizer_utils, "is_relu_node", lambda _: False)
    with unfused if is_dynamic else contextlib.nullcontext():
        prepared: torch.nn.Module = prepare_pt2e(module, quantizer)
    return prepared
