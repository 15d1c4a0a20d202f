"""Compiles Inductor's C++ into a shared library that holds no path of the build machine.

The headers and the library's C interface are the same for every model, so they are compiled once if
there is a cache. The library's bytes are the same either way.
"""

import concurrent.futures
import dataclasses
import functools
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

import torch

from torch_exporter.backends.aoti import packed_operator
from torch_exporter.backends.aoti.inductor import Source
from torch_exporter.backends.aoti.sdk_cache import SdkCache
from torch_exporter.errors import ExportError

_TORCH = Path(torch.__file__).parent
_KERNELS = Path(__file__).with_name("kernels")
# With weights outside the library, the runtime reads only the blob's size from this symbol.
_BLOB_SIZE = """\
alignas(64) extern const unsigned long long _binary_constants_bin_start[] = {{{size}ULL}};
"""
_END_OF_INTERFACE = '} // extern "C"\n'
# torch's own macro says which call into ATen failed, but not why.
_WRAPPER_HEADERS = """\
#include <torch/csrc/inductor/aoti_include/cpu.h>
#include <iostream>
extern "C" const char* torch_exception_get_what_without_backtrace();
#undef AOTI_TORCH_ERROR_CODE_CHECK
#define AOTI_TORCH_ERROR_CODE_CHECK(call) \\
  if ((call) != AOTI_TORCH_SUCCESS) \\
    throw std::runtime_error(torch_exception_get_what_without_backtrace());
"""
# The caller gets the error too, and this copy would put a stack trace in a service's log.
_PRINTS_ERROR = """std::cerr << "Error: " << e.what() << '\\n';"""
# torch's Python binding keeps the GIL during a run. Our loader sets these hooks to release it.
_RUN_HOOKS = """\
extern "C" {
struct RunHooks {
  void* (*before)();
  void (*after)(void*);
} torch_artifacts_run_hooks;
}
struct WithRunHooks {
  const RunHooks hooks = torch_artifacts_run_hooks;
  void* const saved = hooks.before ? hooks.before() : nullptr;
  ~WithRunHooks() { if (hooks.before) hooks.after(saved); }
};
"""
_START_OF_RUN = re.compile(r"AOTIRuntimeError AOTInductorModelContainerRun\([^{]*\{")
_KERNEL_HEADERS = "#include <torch/csrc/inductor/cpp_prefix.h>\n"
_MODEL_BASE = "torch/csrc/inductor/aoti_runtime/model_base.h"
_DEVICE_PARSER = re.compile(r"(?s)  std::regex re\(.*?\n}\n")
_CPU_ONLY_PARSER = """\
  AOTI_RUNTIME_CHECK(device_str == "cpu", "Invalid device: " + device_str);
  device_type = aoti_torch_device_type_cpu();
  device_idx = -1;
}
"""


def build_library(
    source: Source, blob_size: int, compiler: str, work: Path, cache: Path | None, library: Path
) -> None:
    work.mkdir()
    sdk_cache = SdkCache(cache, [Path(compiler).parents[1], _TORCH.parent], Path(__file__))
    gcc = _Gcc(compiler, Path(compiler).resolve().parents[1], work, sdk_cache)
    interface, end, wrapper = source.wrapper.partition(_END_OF_INTERFACE)
    assert end, "Inductor's wrapper no longer starts with the C interface"
    interface, count = _START_OF_RUN.subn(r"\g<0> const WithRunHooks with_hooks;", interface)
    assert count == 1, "Inductor's C interface no longer has one function that runs the model"
    interface = _RUN_HOOKS + interface.replace(_PRINTS_ERROR, "")
    kernels = source.kernels.replace(_KERNEL_HEADERS, "") + _BLOB_SIZE.format(size=blob_size)
    kernel_headers = _KERNEL_HEADERS if source.kernels.strip() else ""
    has_packed_layers = packed_operator.FUNCTION in wrapper
    wrapper = packed_operator.DECLARATION * has_packed_layers + wrapper
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        units = [
            pool.submit(gcc.cached_interface, interface + end, source.wrapper_flags),
            pool.submit(gcc.object, "wrapper", wrapper, source.wrapper_flags, _WRAPPER_HEADERS),
            pool.submit(gcc.object, "kernels", kernels, source.kernel_flags, kernel_headers),
        ]
        units += [pool.submit(gcc.cached_packed_layer, source.march)] if has_packed_layers else []
    # -ltorch is left out, since it would make a C++ service load gigabytes of CUDA libraries.
    libraries = [f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10", "-l:libgomp.so.1", "-pthread"]
    objects = [unit.result() for unit in units]
    gcc.run(work, "-shared", *objects, *libraries, "-Wl,-z,noexecstack", "-o", library.absolute())


@dataclasses.dataclass(frozen=True)
class _Gcc:
    program: str
    root: Path
    work: Path
    cache: SdkCache

    def cached_interface(self, text: str, flags: Sequence[str]) -> Path:
        def fill(folder: Path) -> None:
            _write_headers(folder, "")
            self._compile(folder, folder, "interface", text, flags)

        return self.cache.folder([text, *flags], fill, fallback=self.work) / "interface.o"

    def cached_packed_layer(self, march: str) -> Path:
        """Compiles our own kernels, which are the same for every model."""
        files = {each.name: each.read_text(encoding="utf-8") for each in sorted(_KERNELS.iterdir())}
        flags = ["-std=c++17", "-O2", "-fPIC", "-fopenmp", "-fno-math-errno", "-ffp-contract=fast"]
        flags += ["-fschedule-insns", "-fsched-pressure"]  # They interleave independent work.
        flags += [f"-march={march}", f"-I{_TORCH / 'include'}"]

        def fill(folder: Path) -> None:
            (folder := folder / "packed_layer").mkdir()
            for name, text in files.items():
                (folder / name).write_text(text, encoding="utf-8")
            self.run(folder, "-c", "packed_layer.cc", *self._flags(folder, flags))

        folder = self.cache.folder([*files.values(), *flags], fill, fallback=self.work)
        return folder / "packed_layer/packed_layer.o"

    def object(self, name: str, text: str, flags: Sequence[str], headers: str) -> Path:
        def precompile(folder: Path) -> None:
            _write_headers(folder, headers)
            self.run(folder, "-x", "c++-header", folder / "prefix.h", *self._flags(folder, flags))

        # Precompiling takes twice as long as parsing, so it does not pay for a single model.
        folder = self.cache.folder_on_second_use([headers, *flags], precompile)
        if not folder:
            _write_headers(folder := self.work / name, headers)
        return self._compile(self.work, folder, name, text, flags)

    def run(self, folder: Path, *arguments: str | Path) -> None:
        command = [self.program, *arguments]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if result.returncode:
            lines = result.stderr.splitlines()
            errors = "\n".join([line for line in lines if "error" in line] or lines)
            print(result.stderr)
            raise ExportError("compiling Inductor's C++ failed") from RuntimeError(errors)

    def _compile(
        self, folder: Path, headers: Path, name: str, text: str, flags: Sequence[str]
    ) -> Path:
        (folder / f"{name}.cpp").write_text(text, encoding="utf-8")
        own = ["-include", str(headers / "prefix.h"), f"-frandom-seed={name}"]
        self.run(folder, "-c", f"{name}.cpp", *self._flags(headers, flags), *own)
        return folder / f"{name}.o"

    def _flags(self, headers: Path, flags: Sequence[str]) -> list[str]:
        return [
            f"-I{headers}",
            *flags,
            "-w",
            "-pipe",
            f"-ffile-prefix-map={headers}=torch/include",
            f"-ffile-prefix-map={_TORCH}=torch",
            f"-ffile-prefix-map={self.root}=gcc",
            # Unique symbols would be shared with every other model in the process.
            "-fno-gnu-unique",
        ]


def _write_headers(folder: Path, prefix: str) -> None:
    (folder / _MODEL_BASE).parent.mkdir(parents=True, exist_ok=True)
    (folder / _MODEL_BASE).write_text(_model_base(), encoding="utf-8")
    (folder / "prefix.h").write_text(prefix)


@functools.cache
def _model_base() -> str:
    """Returns torch's model_base.h without its std::regex, which takes half the compile time."""
    text = (_TORCH / "include" / _MODEL_BASE).read_text(encoding="utf-8")
    return _DEVICE_PARSER.sub(_CPU_ONLY_PARSER, text)
