"""Compiles TVM's CUDA source for each GPU, with NVIDIA's libraries and no GPU.

Left alone, TVM would store the source, and need a compiler each time that it loads the library.
"""

import contextlib
import ctypes
import importlib.metadata
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import tvm
import tvm_ffi
from cuda.bindings import nvfatbin, nvrtc

from torch_exporter.errors import ExportError

_HOOK = "tvm_callback_cuda_postproc"
# In place of TVM's, which needs headers that only a whole CUDA toolkit has.
_PREAMBLE = """\
#include <cuda_fp16.h>
#include <math_constants.h>
using int64_t = long long;
using uint64_t = unsigned long long;
using uint = unsigned int;
using uchar = unsigned char;

"""
# In the stored module: its kind, its length, and then its format. Each name follows its length.
_AS_SOURCE = re.compile(rb"(\x04\x00{7}cuda.{8}\x04\x00{7})cuda", re.DOTALL)


def target(host: Any, archs: Sequence[int]) -> Any:
    """With all that TVM would otherwise ask the build machine's GPU."""
    _, known = nvrtc.nvrtcGetSupportedArchs()
    if unknown := [arch for arch in archs if arch not in known]:
        raise ExportError(f"`cuda_archs` has {unknown}, but CUDA compiles only for {known}.")
    limits = {"max_shared_memory_per_block": 48 * 1024, "max_threads_per_block": 1024}
    fields = {"kind": "cuda", "arch": f"sm_{min(archs)}", "thread_warp_size": 32, **limits}
    return tvm.target.Target(fields, host=host)


@contextlib.contextmanager
def compiled_for(archs: Sequence[int], source_file: Path) -> Iterator[None]:
    """A module that is built within holds machine code in place of its source."""

    def replace(source: str, _target: Any) -> bytes:
        source = _PREAMBLE + source[source.index('extern "C" __global__') :]
        source_file.write_text(source)
        return _joined({arch: _cubin(source, arch) for arch in archs})

    tvm_ffi.register_global_func(_HOOK, replace, override=True)
    try:
        with mock.patch.dict(os.environ, TVM_COMPILE_FORCE_FALLBACK="1"):
            yield
    finally:
        tvm_ffi.remove_global_func(_HOOK)


def mark_as_compiled(library: Path) -> None:
    """TVM has no way to set the format. It hands any but `cuda` straight to the driver."""
    code, count = _AS_SOURCE.subn(rb"\1fatb", library.read_bytes())
    assert count == 1, "TVM has changed how it stores a CUDA module"
    library.write_bytes(code)


def _file_of(distribution: str, name: str) -> Path:
    (file,) = (each for each in importlib.metadata.files(distribution) or () if each.name == name)
    return Path(file.locate())


def _cubin(source: str, arch: int) -> bytes:
    headers = _file_of("nvidia-cuda-runtime", "cuda_fp16.h").parent
    # Kernels say where to fuse a product with a sum. Doing so elsewhere would change results.
    flags = [f"--gpu-architecture=sm_{arch}", "--fmad=false", f"--include-path={headers}"]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    (failed,) = nvrtc.nvrtcCompileProgram(program, len(flags), [each.encode() for each in flags])
    kind = "ProgramLog" if failed else "CUBIN"
    result = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
    getattr(nvrtc, f"nvrtcGet{kind}")(program, result)
    nvrtc.nvrtcDestroyProgram(program)
    if failed:
        raise RuntimeError(result.decode())
    return bytes(result)


def _joined(cubins: dict[int, bytes]) -> bytes:
    """The driver picks the one for its GPU."""
    ctypes.CDLL(str(_file_of("nvidia-nvfatbin", "libnvfatbin.so.13")))
    handle = nvfatbin.create([], 0)
    for arch, cubin in cubins.items():
        nvfatbin.add_cubin(handle, cubin, len(cubin), str(arch), "kernels")
    result = bytearray(nvfatbin.size(handle))
    nvfatbin.get(handle, result)
    nvfatbin.destroy(handle)
    return bytes(result)
