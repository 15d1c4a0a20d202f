"""Reads Triton's requests and makes its responses."""

import ctypes
import json
import traceback
from collections.abc import Collection, Mapping
from typing import Any

import numpy
import triton_python_backend_utils as triton

from torch_artifacts import arrays
from torch_artifacts.errors import InputError
from torch_artifacts.signature import TensorSpec

_MOST_TEXT_BYTES = 2**20


def parameters(request: Any, known: Collection[str]) -> dict[str, Any]:
    """Returns the request's parameters. Any other keyword could make transformers run code."""
    given: dict[str, Any] = json.loads(request.parameters())
    if unknown := given.keys() - known:
        raise InputError(
            f"there is no request parameter '{min(unknown)}'; the model takes "
            f"{', '.join(sorted(known))}"
        )
    return given


def text(content: bytes) -> str:
    if len(content) > _MOST_TEXT_BYTES:
        raise InputError(f"a text may have at most {_MOST_TEXT_BYTES} bytes, got {len(content)}")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"a text must be in UTF-8 ({error})") from None


def array_of(spec: TensorSpec, tensor: Any) -> arrays.Array:
    """Returns an input. Triton passes bfloat16 only through DLPack."""
    if spec.dtype != "bfloat16":
        return numpy.asarray(tensor.as_numpy())
    return arrays.checked(spec, tensor).view(arrays.public_dtype(spec.dtype))


def response(outputs: Mapping[str, Any]) -> Any:
    return triton.InferenceResponse([_tensor(*each) for each in outputs.items()])


def _tensor(name: str, output: Any) -> Any:
    array = numpy.asarray(output, object if isinstance(output, list) else None, order="C")
    if array.dtype.name != "bfloat16":
        return triton.Tensor(name, array)
    capsule = arrays.bfloat16_capsule(array.view(numpy.uint16))
    # Triton frees the tensor, but gives the capsule a name that NumPy would complain of.
    ctypes.pythonapi.PyCapsule_SetDestructor(ctypes.py_object(capsule), None)
    return triton.Tensor.from_dlpack(name, capsule)


def failure(error: Exception) -> Any:
    """Returns the response for an error: status 400 for bad input, and otherwise 500."""
    if isinstance(error, InputError):
        message, code = str(error), triton.TritonError.INVALID_ARG
    else:
        triton.Logger.log_error("".join(traceback.format_exception(error)))
        message, code = f"{type(error).__name__}: {error}", triton.TritonError.INTERNAL
    return triton.InferenceResponse([], error=triton.TritonError(message, code))
