"""Compiles Inductor's C++ into a library that names no folder of the build machine."""

import concurrent.futures
import subprocess
from pathlib import Path

import torch

from torch_exporter.backends.aoti.inductor import Source
from torch_exporter.errors import ExportError

_TORCH = Path(torch.__file__).parent
# With weights outside the library, the runtime reads only the blob's size from this symbol.
_BLOB_SIZE = """\
alignas(64) extern const unsigned long long _binary_constants_bin_start[] = {{{size}ULL}};
"""


def build_library(source: Source, blob_size: int, compiler: str, work: Path, library: Path) -> None:
    work.mkdir()
    compiler_root = Path(compiler).resolve().parents[1]
    common = [
        f"-ffile-prefix-map={_TORCH}=torch",
        f"-ffile-prefix-map={compiler_root}=gcc",
        # Unique symbols would be shared with every other model in the process, and never unloaded.
        "-fno-gnu-unique",
    ]

    def run(*arguments: str | Path) -> None:
        result = subprocess.run([compiler, *arguments], cwd=work, capture_output=True, text=True)
        if result.returncode:
            lines = result.stderr.splitlines()
            errors = [line for line in lines if "error" in line] or lines
            print(result.stderr)
            raise ExportError("compiling Inductor's C++ failed") from RuntimeError(
                "\n".join(errors)
            )

    def compile_unit(name: str, text: str, flags: list[str]) -> str:
        (work / f"{name}.cpp").write_text(text, encoding="utf-8")
        run("-c", f"{name}.cpp", *flags, *common, f"-frandom-seed={name}")
        return f"{name}.o"

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        units = [
            pool.submit(compile_unit, "wrapper", source.wrapper, source.wrapper_flags),
            pool.submit(compile_unit, "kernels", source.kernels, source.kernel_flags),
            pool.submit(compile_unit, "blob_size", _BLOB_SIZE.format(size=blob_size), ["-fPIC"]),
        ]
    # Without -ltorch, which would make a C++ service load gigabytes of CUDA libraries.
    libraries = [f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10", "-l:libgomp.so.1", "-pthread"]
    objects = [unit.result() for unit in units]
    run("-shared", *objects, *libraries, "-Wl,-z,noexecstack", "-o", library.absolute())
