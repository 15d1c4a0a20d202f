"""Compiles TVM's CUDA source for each GPU, with NVIDIA's libraries and no GPU.

The result is a fat binary: machine code for each architecture, and PTX, which the driver compiles
for any later one.
"""

import contextlib
import ctypes
import importlib.metadata
import os
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from cuda.bindings import nvfatbin, nvrtc

from torch_kernels.errors import KernelError

# The T4, A100, A10, L4, H100, B200 and RTX 50. Each also serves the later minor versions.
DEFAULT_ARCHS = (75, 80, 86, 89, 90, 100, 120)
_DRIVER = "libcuda.so.1"
_HOOK = "tvm_callback_cuda_compile"
# This replaces TVM's preamble, which needs headers that only a whole CUDA toolkit has.
_PREAMBLE = """\
#include <cuda_fp16.h>
#include <math_constants.h>
using int64_t = long long;
using uint64_t = unsigned long long;
using uint = unsigned int;
using uchar = unsigned char;

"""


def tvm_target(host: Any, archs: Sequence[int]) -> Any:
    """Returns TVM's target, with every field that it would otherwise read from the host's GPU."""
    _, known = nvrtc.nvrtcGetSupportedArchs()
    if unknown := [arch for arch in archs if arch not in known]:
        raise KernelError(f"`cuda_archs` has {unknown}, but CUDA compiles only for {known}.")
    limits = {"max_shared_memory_per_block": 48 * 1024, "max_threads_per_block": 1024}
    fields = {"kind": "cuda", "arch": f"sm_{min(archs)}", "thread_warp_size": 32, **limits}
    return tvm.target.Target(fields, host=host)


def load_module_factory(compiler: str, scratch: Path) -> None:
    """Loads TVM's CUDA library, without which TVM would store source in place of machine code.

    That library links NVIDIA's driver, but calls it only to run a kernel. So where there is no
    driver, an empty library of the same name will do.
    """
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        stub = scratch / _DRIVER
        flags = ["-shared", "-nostdlib", f"-Wl,-soname,{_DRIVER}", "-xc", os.devnull]
        subprocess.run([compiler, *flags, "-o", stub], check=True)
        ctypes.CDLL(str(stub))
    # ctypes would look up all of the driver's functions at once.
    library = _file_of("apache-tvm", "libtvm_runtime_cuda.so")
    if not ctypes.CDLL(None).dlopen(bytes(library), os.RTLD_LAZY):
        raise KernelError(f"Cannot load {library.name}, which needs torch's wheel for CUDA 13.")


@contextlib.contextmanager
def compiled_for(archs: Sequence[int], source_file: Path) -> Iterator[None]:
    """Makes any module that is built in this context hold a fat binary for these architectures."""

    def compile_source(source: str) -> bytes:
        source = _PREAMBLE + source[source.index('extern "C" __global__') :]
        source_file.write_text(source)
        return _fat_binary(source, archs)

    tvm_ffi.register_global_func(_HOOK, compile_source, override=True)
    try:
        yield
    finally:
        tvm_ffi.remove_global_func(_HOOK)


def _file_of(distribution: str, name: str) -> Path:
    (file,) = (each for each in importlib.metadata.files(distribution) or () if each.name == name)
    return Path(file.locate())


def _compiled(source: str, arch: int) -> tuple[bytes, bytes]:
    """Returns the machine code and the PTX."""
    headers = _file_of("nvidia-cuda-runtime", "cuda_fp16.h").parent
    # Kernels ask for each fused multiply-add. Fusing others would change results.
    flags = [f"--gpu-architecture=sm_{arch}", "--fmad=false", f"--include-path={headers}"]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])

    def result(kind: str) -> bytes:
        content = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{kind}")(program, content)
        return bytes(content)

    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), [each.encode() for each in flags])[0]:
            raise RuntimeError(result("ProgramLog").decode())
        return result("CUBIN"), result("PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fat_binary(source: str, archs: Sequence[int]) -> bytes:
    ctypes.CDLL(str(_file_of("nvidia-nvfatbin", "libnvfatbin.so.13")))
    handle = nvfatbin.create([], 0)
    for arch in archs:
        cubin, ptx = _compiled(source, arch)
        nvfatbin.add_cubin(handle, cubin, len(cubin), str(arch), "kernels")
        if arch == min(archs):
            nvfatbin.add_ptx(handle, ptx, len(ptx), str(arch), "kernels", "--fmad=false")
    result = bytearray(nvfatbin.size(handle))
    nvfatbin.get(handle, result)
    nvfatbin.destroy(handle)
    return bytes(result)
