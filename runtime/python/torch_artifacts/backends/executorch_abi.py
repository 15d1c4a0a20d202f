"""Declares the parts of ExecuTorch's C++ interface that executorch_module.py calls.

The wheel's own Python binding needs torch, holds the GIL during a call, and fills enough memory for
the largest sizes when it loads. Its C++ libraries have none of those faults. Their ABI is private,
so `RELEASES` lists those that are known to have it, and a test checks the layouts.
"""

import ctypes
import functools
import importlib.metadata
from ctypes import POINTER, Structure, c_bool, c_char, c_char_p, c_int, c_int8, c_size_t, c_void_p
from typing import Any

RELEASES = ("1.5", "1.6")
INVALID_ARGUMENT = 0x12  # An error code.
READ_FILES, MAP_FILES = 0, 1
CHECK_CONSISTENCY = 1
TENSOR_TAG = 1
INTEGER_OPTION = 1
SCALAR_TYPES = {"uint8": 0, "int8": 1, "int16": 2, "int32": 3, "int64": 4, "bool": 11}
SCALAR_TYPES |= {"float16": 5, "float32": 6, "float64": 7, "bfloat16": 15}
MODULE_BYTES = 4096  # More than a Module takes. Only the library reads its fields.


class String(Structure):
    """A std::string that the library only reads."""

    _fields_ = (("data", c_char_p), ("size", c_size_t), ("capacity", c_size_t * 2))

    def __init__(self, text: bytes) -> None:
        super().__init__(text, len(text), (len(text), 0))


class Span(Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t))


class Result(Structure):
    """A Result of a value of 8 bytes. If it is not ok, the value's lower half is the error."""

    _fields_ = (("value", ctypes.c_uint64), ("is_ok", c_bool))


class HierarchicalAllocator(Structure):
    _fields_ = (("unused", Span * 16), ("buffers", Span), ("devices", Span))


class TensorImpl(Structure):
    _fields_ = (
        ("sizes", POINTER(c_int)),
        ("dim_order", POINTER(ctypes.c_uint8)),
        ("strides", POINTER(c_int)),
        ("data", c_void_p),
        ("rank", c_size_t),
        ("numel", c_size_t),
        ("numel_bound", c_size_t),
        ("scalar_type", c_int8),
        ("dynamism_and_device", c_int8 * 7),
    )


class EValue(Structure):
    _fields_ = (("tensor", POINTER(TensorImpl)), ("tag", ctypes.c_uint32))


class BackendOption(Structure):
    _fields_ = (("key", c_char * 64), ("value", c_int * 64), ("kind", ctypes.c_uint8))


class _BackendOptions(Structure):
    _fields_ = (("backend", c_char * 64), ("options", Span))


class LoadBackendOptionsMap(Structure):
    _fields_ = (("entries", _BackendOptions * 8), ("size", c_size_t))


_RUNTIME, _MODULE = "10executorch7runtime", "_ZN10executorch9extension6module6Module"
_THREADPOOL = "_ZN10executorch9extension10threadpool"
_STRING = "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"


class Functions:
    """The functions, by their mangled names. `this` and a returned Result are passed first."""

    def __init__(self) -> None:
        folder = importlib.metadata.distribution("executorch").locate_file("executorch/lib")
        # A PyDLL keeps the GIL, which is faster for a call that returns at once.
        slow, quick = (kind(f"{folder}/libexecutorch.so") for kind in (ctypes.CDLL, ctypes.PyDLL))
        for name in ("kernels_optimized", "kernels_quantized", "backend_xnnpack"):
            ctypes.CDLL(f"{folder}/libexecutorch_{name}.so")  # Each registers what it has.
        pool = ctypes.PyDLL(f"{folder}/libexecutorch_threadpool.so")

        # Module(program, data, load mode, event tracer, allocator, allocator, share arenas)
        self.construct_module = slow[
            f"{_MODULE}C1E{_STRING}SA_NS2_8LoadModeESt10unique_ptrINS_7runtime11EventTracerE"
            "St14default_deleteISE_EESC_INSD_15MemoryAllocatorESF_ISI_EESK_b"
        ]
        self.destroy_module = quick[f"{_MODULE}D1Ev"]
        self.load_program = slow[f"{_MODULE}4loadENS_7runtime7Program12VerificationE"]
        self.method_meta = quick[f"{_MODULE}11method_metaE{_STRING}"]
        self.buffer_count = quick[f"_ZNK{_RUNTIME}10MethodMeta26num_memory_planned_buffersEv"]
        self.buffer_size = quick[f"_ZNK{_RUNTIME}10MethodMeta26memory_planned_buffer_sizeEm"]
        # load_method(name, planned memory, event tracer, back end options, kernels)
        self.load_method = slow[
            f"{_MODULE}11load_methodE{_STRING}PNS_7runtime21HierarchicalAllocatorE"
            "PNSB_11EventTracerEPKNSB_21LoadBackendOptionsMapESt6vectorINSB_6KernelESaISK_EE"
        ]
        self.find_method = quick[f"{_MODULE}6methodE{_STRING}"]
        self.set_inputs = quick[f"_ZN{_RUNTIME}6Method10set_inputsERKNS0_8ArrayRefINS0_6EValueEEE"]
        self.execute = slow[f"_ZN{_RUNTIME}6Method7executeEv"]
        self.output_count = quick[f"_ZNK{_RUNTIME}6Method12outputs_sizeEv"]
        self.output = _returning(POINTER(EValue), quick[f"_ZNK{_RUNTIME}6Method10get_outputEm"])
        self.bypass_pool = pool[f"{_THREADPOOL}17NoThreadPoolGuard11set_enabledEb"]
        self.pool = _returning(_Pointer, pool[f"{_THREADPOOL}15get_pthreadpoolEv"])
        self.pool_size = pool.pthreadpool_get_threads_count
        self.resize_pool = pool.pthreadpool_set_threads_count


class _Pointer(c_void_p):
    """ctypes returns a c_void_p as an int, and would pass that on as 32 bits. A subclass stays."""


def _returning(result_type: Any, function: Any) -> Any:
    function.restype = result_type
    return function


functions = functools.cache(Functions)
