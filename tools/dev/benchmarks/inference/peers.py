"""The engines that a team would use without these rules, each set up as its makers advise.

A network is exported and quantized once. Each engine then compiles it for exactly the sizes that
it is timed at, which is its best case.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import nncf
import onnx
import onnxruntime
import openvino
import torch
from onnxruntime import quantization
from onnxruntime.transformers import optimizer

Inputs = Sequence[torch.Tensor]
Call = Callable[[], Any]  # Returns a list that holds the network's one output.


def export(model: torch.nn.Module, batches: Sequence[Inputs], folder: Path) -> None:
    """Writes the files of all engines. `batches` calibrate their static quantization."""
    feeds = list(map(_feed, batches))
    axes = {name: {n: f"{name}_{n}" for n in range(2)} for name in feeds[0]}
    for name, each in zip(axes, batches[0], strict=True):
        # The second axis of a batch of sequences is their length.
        is_sequence = any(x[name].shape[1] != each.shape[1] for x in feeds)
        axes[name] = axes[name] if is_sequence else {0: f"{name}_0"}
    plain = folder / "plain.onnx"
    # Only the tracing exporter keeps an LSTM of any length as one operator.
    torch.onnx.export(
        model, tuple(batches[0]), plain, dynamo=False, input_names=list(axes), dynamic_axes=axes
    )
    operators = {node.op_type for node in onnx.load(plain).graph.node}
    is_transformer = "Softmax" in operators

    sources = [plain]
    if is_transformer:
        sources.append(folder / "fused.onnx")
        optimizer.optimize_model(str(plain), opt_level=0).save_model_to_file(str(sources[-1]))
    for source in sources:
        if is_transformer or "Conv" not in operators:
            quantization.quantize_dynamic(
                source,
                source.with_suffix(".int8.onnx"),
                ["MatMul", "Attention", "LSTM"],
                extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
            )
        else:
            _quantize_statically(source, feeds)

    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    quantized = nncf.quantize(
        openvino.Core().read_model(plain),
        nncf.Dataset(feeds),
        model_type=kind,
        subset_size=len(feeds),
        # Bias correction is slow to compute, and does not change the speed.
        advanced_parameters=nncf.AdvancedQuantizationParameters(disable_bias_correction=True),
    )
    openvino.save_model(quantized, folder / "int8.xml", compress_to_fp16=False)


def _quantize_statically(source: Path, feeds: Sequence[Mapping[str, Any]]) -> None:
    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        get_next = staticmethod(functools.partial(next, iter(feeds), None))

    quantization.quantize_static(
        source,
        source.with_suffix(".int8.onnx"),
        Reader(),
        per_channel=True,
        reduce_range=True,  # Without VNNI, 8-bit weights would saturate.
        activation_type=quantization.QuantType.QUInt8,
    )


def onnx_runtime(folder: Path, inputs: Inputs, threads: int, *, is_int8: bool) -> list[Call]:
    """Returns a call for each form of the network: as exported, and with attention fused."""
    options, feed = onnxruntime.SessionOptions(), _feed(inputs)
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    for name, each in feed.items():
        for axis, length in enumerate(each.shape):
            options.add_free_dimension_override_by_name(f"{name}_{axis}", length)
    paths = (folder / f"{form}{'.int8' * is_int8}.onnx" for form in ("plain", "fused"))
    sessions = [onnxruntime.InferenceSession(path, options) for path in paths if path.exists()]
    return [functools.partial(session.run, None, feed) for session in sessions]


def open_vino(folder: Path, inputs: Inputs, threads: int, *, is_int8: bool) -> list[Call]:
    core, feed = openvino.Core(), _feed(inputs)
    model = core.read_model(folder / ("int8.xml" if is_int8 else "plain.onnx"))
    model.reshape({name: list(each.shape) for name, each in feed.items()})
    # Without the last setting, it would compute in bfloat16 where the CPU has that.
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    settings |= {"INFERENCE_PRECISION_HINT": "f32"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return [functools.partial(request.infer, feed, share_inputs=True, share_outputs=True)]


def _feed(inputs: Inputs) -> dict[str, Any]:
    return {f"x{number}": each.numpy() for number, each in enumerate(inputs)}
