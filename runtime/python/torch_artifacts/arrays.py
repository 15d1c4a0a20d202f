"""Checks and converts NumPy arrays, in which callers without torch pass tensors.

NumPy has no bfloat16. Within the runtime, such an array is uint16 with the same bits. Callers see
it as `ml_dtypes.bfloat16`.
"""

import ctypes
import functools
import math
import types
from typing import Any

import numpy
from numpy.typing import NDArray

from torch_artifacts.errors import InputError
from torch_artifacts.signature import DTYPE_NAMES, TensorSpec

Array = NDArray[Any]
DTYPES = {name: numpy.dtype("uint16" if name == "bfloat16" else name) for name in DTYPE_NAMES}
_NATIVE_DTYPES = {name: dtype for name, dtype in DTYPES.items() if name != "bfloat16"}
_ALIGNMENT = 64  # A cache line, so that no SIMD load straddles two.
_DLPACK_CPU, _DLPACK_UINT, _DLPACK_BFLOAT = 1, 1, 4
_DLPACK_DTYPE_OFFSET = 20  # Where a DLTensor holds its dtype's code.


def checked(spec: TensorSpec, value: Any) -> Array:
    """Returns a view of an array or a DLPack tensor. Raises InputError for any other dtype."""
    if type(value) is numpy.ndarray and value.dtype is _NATIVE_DTYPES.get(spec.dtype):
        return value
    if isinstance(value, numpy.ndarray | numpy.generic):
        if hasattr(value, "mask"):
            raise InputError(f"input '{spec.name}' is a masked array. Call its filled() first.")
        array, dtype = numpy.asarray(value), str(value.dtype)
    elif hasattr(value, "__dlpack__"):
        array, dtype = _from_dlpack(spec, value)
    else:
        raise InputError(
            f"input '{spec.name}' must be a tensor or an array, got {type(value).__name__}"
        )
    if dtype != spec.dtype:
        raise InputError(f"input '{spec.name}' must be {spec.dtype}, got {dtype}")
    return array.view(DTYPES[spec.dtype])


def is_off_the_cpu(value: Any) -> bool:
    """Whether it is a DLPack tensor on some other device."""
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] != _DLPACK_CPU


def _from_dlpack(spec: TensorSpec, tensor: Any) -> tuple[Array, str]:
    """Returns a view of the tensor, and the name of its dtype."""
    if is_off_the_cpu(tensor):
        raise InputError(f"input '{spec.name}' must be on cpu")
    try:
        if spec.dtype == "bfloat16":
            capsule = tensor.__dlpack__()
            if (code := _dtype_code(capsule)).value == _DLPACK_BFLOAT:
                code.value = _DLPACK_UINT
                bits = type("Bits", (), {"__dlpack__": lambda *_, **__: capsule})
                return numpy.from_dlpack(bits()), "bfloat16"
        array = numpy.from_dlpack(tensor)
    except (BufferError, RuntimeError) as error:
        raise InputError(f"input '{spec.name}' must be a dense {spec.dtype}: {error}") from None
    return array, str(array.dtype)


def bfloat16_capsule(bits: Array) -> Any:
    """Returns a DLPack capsule of the bfloat16 tensor whose bits are this uint16 array."""
    _dtype_code(capsule := bits.__dlpack__()).value = _DLPACK_BFLOAT
    return capsule


def _dtype_code(capsule: Any) -> ctypes.c_uint8:
    return ctypes.c_uint8.from_address(
        _capsule_address(capsule, b"dltensor") + _DLPACK_DTYPE_OFFSET
    )


_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def public_dtype(name: str) -> numpy.dtype[Any]:
    """Returns the dtype that callers see."""
    if name != "bfloat16":
        return DTYPES[name]
    try:
        import ml_dtypes  # It takes half a second, so only those who need it wait.
    except ImportError:
        raise InputError(
            "a bfloat16 array needs the package ml_dtypes. Install it, or pass torch tensors."
        ) from None
    dtype: numpy.dtype[Any] = numpy.dtype(ml_dtypes.bfloat16)
    return dtype


def in_memory_order(spec: TensorSpec, array: Array) -> Array:
    """Returns a view whose axes are in the order of the spec's layout."""
    return numpy.moveaxis(array, 1, -1) if _is_channels_last(spec, array) else array


def in_logical_order(spec: TensorSpec, array: Array) -> Array:
    """Undoes `in_memory_order`."""
    return numpy.moveaxis(array, -1, 1) if _is_channels_last(spec, array) else array


def _is_channels_last(spec: TensorSpec, array: Array) -> bool:
    return spec.layout == "channels_last" and array.ndim > 3  # An absent input has one axis.


def in_layout(spec: TensorSpec, array: Array) -> Array:
    """Returns the array in the spec's layout, and aligned. It is copied only if necessary."""
    flags = in_memory_order(spec, array).flags
    return writable(array) if flags.c_contiguous and flags.aligned else copy(spec, array)


def copy(spec: TensorSpec, array: Array) -> Array:
    """Returns a copy in the spec's layout, with room after it, which XNNPACK's kernels read."""
    memory = numpy.zeros(array.nbytes + 2 * _ALIGNMENT, numpy.uint8)
    start, source = -memory.ctypes.data % _ALIGNMENT, in_memory_order(spec, array)
    result = numpy.ndarray(source.shape, array.dtype, memory.data, start)
    # The system provides a page only once it is written, so an empty KV cache takes no memory.
    if source.view(f"u{array.itemsize}").max(initial=0):
        result[...] = source
    return in_logical_order(spec, result)


def writable(array: Array) -> Array:
    """Returns a view without the read-only flag, which TVM and torch refuse even just to read."""
    if array.flags.writeable:
        return array
    interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return numpy.asarray(types.SimpleNamespace(__array_interface__=interface, owner=array))


def size_in_bytes(spec: TensorSpec) -> int:
    """Returns the size of a tensor whose shape is fixed, as that of state is."""
    return math.prod(spec.shape_at({})) * DTYPES[spec.dtype].itemsize
