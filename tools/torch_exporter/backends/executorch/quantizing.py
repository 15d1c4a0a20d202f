"""Post-training quantization to int8, in the form that XNNPACK runs."""

from collections.abc import Mapping

import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from torch_exporter.backends import CompileRequest, programs
from torch_exporter.backends.executorch import row_major
from torch_exporter.errors import ExportError, while_doing


class _Flat(torch.nn.Module):
    """Takes `*tensors`, as export_flat expects."""

    def __init__(self, quantized: torch.nn.Module) -> None:
        super().__init__()
        self.quantized = quantized

    def forward(self, *tensors: torch.Tensor) -> object:
        return self.quantized(*tensors)


def to_int8(
    request: CompileRequest, weights: Mapping[str, torch.Tensor]
) -> dict[str, torch.nn.Module]:
    """Calibrates over the model's whole signature, so that the data need not fit a narrower one."""
    graph, signature = request.graph, request.model_signature
    observed = {}
    for name in signature.methods:
        with while_doing(f"preparing '{name}' for quantization"):
            module = row_major.module_for(graph, signature, name, weights)
            program = programs.export(module, signature, name)
            config = get_symmetric_quantization_config(is_per_channel=True)
            quantizer = XNNPACKQuantizer().set_global(config)
            observed[name] = prepare_pt2e(program.module(check_guards=False), quantizer)

    uncalibrated = set(request.signature.methods)
    with while_doing("calibrating"), torch.no_grad():
        for case in request.calibration:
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

    with while_doing("quantizing"):
        converted = {name: convert_pt2e(observed[name]) for name in request.signature.methods}
    nodes = (node for module in converted.values() for node in module.graph.nodes)
    if not any("quantized_decomposed" in str(node.target) for node in nodes):
        raise ExportError("`quantize`: XNNPACK can quantize no operator of this model.")
    return {name: _Flat(module) for name, module in converted.items()}
