"""Loads an ExecuTorch program and calls its methods, through the C++ class `Module`."""

import ctypes
import math
import mmap
import os
import weakref
from collections.abc import Mapping, Sequence
from ctypes import addressof, byref, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy

from torch_artifacts import arrays
from torch_artifacts.backends import executorch_abi as abi
from torch_artifacts.signature import TensorSpec

_WORKSPACE_FOR_EACH_PROGRAM = 1
_MAP_NORESERVE = 0x4000
_PADDING = 64  # XNNPACK's kernels read a little past the end of a tensor.
# A buffer from address 1 on, through which an array can view any of the program's memory.
_ALL_MEMORY: Any = (ctypes.c_char * 2**62).from_address(1)


class MethodSpecs(NamedTuple):
    arguments: Sequence[TensorSpec]
    results: Sequence[TensorSpec]


class ExecutorchError(RuntimeError):
    def __init__(self, code: int) -> None:
        super().__init__(f"ExecuTorch error {code:#x}")
        self.code = code


def _check(code: int) -> None:
    if code:
        raise ExecutorchError(code)


def _result(function: Any, *arguments: Any) -> c_void_p:
    """Calls a function that returns a Result, and returns its value."""
    result = abi.Result()
    function(byref(result), *arguments)
    _check(0 if result.is_ok else result.value % 2**32)
    return c_void_p(result.value)


class Module:
    """A loaded program. It has its own working memory, and so runs one call at a time.

    Keep it for as long as its `methods` or their results are in use.
    """

    def __init__(
        self, program: str, data: str, methods: Mapping[str, MethodSpecs], *, mapped: bool
    ) -> None:
        self._library = library = abi.functions()
        self._module = ctypes.create_string_buffer(abi.MODULE_BYTES)
        self._kept: list[Any] = []  # What the module points to.
        paths = (byref(abi.String(os.fsencode(path))) for path in (program, data))
        nothing = (byref(c_void_p()) for _ in range(3))
        mode = abi.MAP_FILES if mapped else abi.READ_FILES
        library.construct_module(self._module, *paths, mode, *nothing, False)
        # This must not run at exit, when another thread may still be in a call.
        weakref.finalize(self, _destroy, self._module, self._kept).atexit = False
        _check(library.load_program(self._module, abi.CHECK_CONSISTENCY))
        self.methods = {name: Method(self._load_method(name), methods[name]) for name in methods}

    def _load_method(self, method: str) -> c_void_p:
        library, name = self._library, byref(abi.String(method.encode()))
        memory = self._planned_memory(byref(_result(library.method_meta, self._module, name)))
        # By default, all programs share XNNPACK's workspace, and wait for each other to use it.
        sharing = (_WORKSPACE_FOR_EACH_PROGRAM,)
        option = abi.BackendOption(b"workspace_sharing_mode", sharing, abi.INTEGER_OPTION)
        options = abi.LoadBackendOptionsMap(((b"XnnpackBackend", (addressof(option), 1)),), 1)
        no_kernels = (c_void_p * 3)()
        _check(library.load_method(self._module, name, memory, None, byref(options), no_kernels))
        return _result(library.find_method, self._module, name)

    def _planned_memory(self, meta: Any) -> Any:
        """Reserves memory for the largest sizes. The system provides only the pages in use."""
        buffers = (abi.Span * self._library.buffer_count(meta))()
        for index, buffer in enumerate(buffers):
            buffer.size = _result(self._library.buffer_size, meta, c_size_t(index)).value or 0
            pages = mmap.mmap(-1, buffer.size + _PADDING, mmap.MAP_PRIVATE | _MAP_NORESERVE)
            buffer.data = addressof(ctypes.c_char.from_buffer(pages))
            self._kept.append(pages)
        allocator = abi.HierarchicalAllocator(buffers=(addressof(buffers), len(buffers)))
        self._kept += [buffers, allocator]
        return byref(allocator)


class Method:
    """A loaded method. It keeps the structs of its arguments, since filling one in is faster."""

    def __init__(self, pointer: c_void_p, specs: MethodSpecs) -> None:
        self._library, self._pointer, self._result_specs = abi.functions(), pointer, specs.results
        # set_inputs reads only the dtype, the sizes and the data.
        self._arguments = [
            abi.TensorImpl(
                sizes=(ctypes.c_int * len(spec.shape))(),
                rank=len(spec.shape),
                scalar_type=abi.SCALAR_TYPES[spec.dtype],
            )
            for spec in specs.arguments
        ]
        self._shapes: list[Any] = [None] * len(specs.arguments)
        values = (abi.EValue(ctypes.pointer(each), abi.TENSOR_TAG) for each in self._arguments)
        self._values = (abi.EValue * len(self._arguments))(*values)
        self._listed = byref(abi.Span(addressof(self._values), len(self._values)))
        if self._library.output_count(pointer) != len(specs.results):
            raise RuntimeError("a method's results are not what the manifest says")
        self._results = [
            self._library.output(pointer, c_size_t(index)).contents
            for index in range(len(specs.results))
        ]

    def __call__(self, arguments: Sequence[Any]) -> list[arrays.Array]:
        """Takes torch tensors or arrays in their layouts. The next call overwrites the results."""
        for index, (tensor, value) in enumerate(zip(self._arguments, arguments, strict=True)):
            tensor.data = address_of(value)
            if (shape := value.shape) != self._shapes[index]:
                self._shapes[index], tensor.numel = shape, math.prod(shape)
                for axis, length in enumerate(shape):
                    tensor.sizes[axis] = length
        _check(self._library.set_inputs(self._pointer, self._listed))
        _check(self._library.execute(self._pointer))
        return list(map(_view, self._result_specs, self._results))


def _view(spec: TensorSpec, value: abi.EValue) -> arrays.Array:
    tensor = value.tensor[0] if value.tag == abi.TENSOR_TAG else None
    if not tensor or tensor.scalar_type != abi.SCALAR_TYPES[spec.dtype]:
        raise RuntimeError(f"'{spec.name}' is not what the manifest says")
    dtype, shape = arrays.DTYPES[spec.dtype], tensor.sizes[: tensor.rank]
    strides = [stride * dtype.itemsize for stride in tensor.strides[: tensor.rank]]
    return numpy.ndarray(shape, dtype, _ALL_MEMORY, (tensor.data or 1) - 1, strides)


def _destroy(module: Any, _kept_until_now: list[Any]) -> None:
    abi.functions().destroy_module(module)


def address_of(value: Any) -> int:
    address: int = value.ctypes.data if isinstance(value, numpy.ndarray) else value.data_ptr()
    return address
