"""Compares a back end's result with the captured graph on the example inputs, while compiling.

This catches only gross errors. Validation and the tests apply the real tolerances.
"""

from collections.abc import Callable, Mapping, Sequence

import torch

from torch_artifacts.signature import TensorSpec
from torch_artifacts.tensors import in_layout
from torch_artifacts.testing.cases import Expected
from torch_artifacts.testing.compare import Tolerances, mismatch
from torch_exporter.backends import CompileRequest
from torch_exporter.lowering import method_export

# Tolerances relative to the largest element. They are far above any rounding error.
_GROSS_ERROR = {"float64": 0.01, "float32": 0.01, "tf32": 0.01, "float16": 0.1, "bfloat16": 0.3}


def find_mismatch(
    request: CompileRequest,
    weights: Mapping[str, torch.Tensor],
    run: Callable[[str, list[torch.Tensor]], Sequence[torch.Tensor]],
) -> str | None:
    """Returns the first gross error, if any. `run` calls a method with its state and inputs."""
    cases = () if request.is_for_debugging else request.examples
    for call in (call for case in cases for call in case.calls):
        assert call.inputs is not None
        method = request.signature.methods[call.method]
        specs = method_export.argument_specs(request.signature, call.method)
        tensors = [*(weights[name] for name in method.state), *call.inputs.values()]
        arguments = list(map(in_layout, specs, tensors))
        results = run(call.method, [each.clone() for each in arguments])  # It may write to state.

        as_traced = {
            name: request.graph.weights[name].empty().copy_(weights[name])
            for name in request.graph.methods[call.method].reads
            if name
        }
        module = method_export.module_for(request.graph, request.signature, call.method, as_traced)
        result_specs = method_export.result_specs(request.signature, call.method)
        for spec, got, want in zip(result_specs, results, module(*arguments), strict=True):
            if problem := _gross_mismatch(request, spec, got, want):
                return f"'{spec.name}' of '{call.method}' is wrong: {problem}"
    return None


def _gross_mismatch(
    request: CompileRequest, spec: TensorSpec, got: torch.Tensor, want: torch.Tensor
) -> str | None:
    if request.settings.get("quantize") or not want.is_floating_point():
        # Rounding may move these a long way, as it does an argmax.
        return None if got.dtype == want.dtype else f"dtype is {got.dtype}, expected {want.dtype}"
    if want.dtype is torch.float16 and (got.dtype, got.shape) == (want.dtype, want.shape):
        got = torch.where(want.isfinite(), got, want)  # Eager may overflow between two operators.
    finite = want[want.isfinite()].abs()
    atol = _GROSS_ERROR[request.precision] * max(float(finite.max()) if len(finite) else 0, 0.01)
    return mismatch(got, Expected.of(spec.name, want), Tolerances(request.precision, atol=atol))
