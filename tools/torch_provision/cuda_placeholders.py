"""Takes CUDA out of PyPI's torch, which then needs none of NVIDIA's wheels.

PyPI has no CPU build of torch, and conda-forge has none for most Python versions. So torch's GPU
kernels are cut out, and each CUDA library that it links gets a placeholder, which has the same
functions and finds no GPU. The CPU code stays as it is, so its results equal the whole torch's.
"""

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from torch_provision import elf
from torch_provision.host import run

# Extensions of torch, such as torchvision, call functions of libcudart that torch itself does not.
RUNTIME_FUNCTIONS = Path(__file__).with_name("cuda_runtime_functions.txt")
_OPENED_FOR_A_GPU = ("libtorch_cuda_linalg.so", "libcaffe2_nvrtc.so")
_CUDA_LIBRARY = re.compile(r"\(NEEDED\).*\[(lib(?:cu|nccl|nv).*)\]")
_CUDA_FUNCTION = re.compile(r"__cuda|cu[a-zA-Z]|nccl|nv[a-zA-Z]")
_MESSAGE = "This torch has no CUDA. Add @torch_sdk//:torch_cuda to the deps."
_CUDA_ERROR_NO_DEVICE = 100
# With these last lines, torch's modules answer as a CPU build's do. They would otherwise warn that
# Triton is missing, and take the placeholder for a wrong version of cuDNN.
_AS_IN_A_CPU_BUILD = {
    "version.py": "cuda = None",
    "backends/cudnn/__init__.py": "_init = lambda: False",
}


def replace_cuda(package: Path, compiler: Path) -> None:
    """Rewrites the folder of torch, using the SDK's compiler. A CPU build stays as it is."""
    libraries = package / "lib"
    if not (libraries / "libtorch_cuda.so").exists():
        return
    for name, line in _AS_IN_A_CPU_BUILD.items():
        with (package / name).open("a") as module:
            module.write(f"\n{line}\n")

    def tool(name: str, *arguments: str | Path) -> str:
        program = compiler / f"bin/x86_64-conda-linux-gnu-{name}"
        return run([program, *arguments], failure=f"{name} failed on torch's libraries.")

    tool("strip", libraries / "libtorch_cuda.so")
    elf.empty_section(libraries / "libtorch_cuda.so", ".nv_fatbin")
    for name in _OPENED_FOR_A_GPU:
        (libraries / name).unlink(missing_ok=True)
    files = list(libraries.glob("*.so"))
    imported = tool("nm", "--dynamic", "--just-symbols", "--undefined-only", *files).split()
    needed = set(_CUDA_LIBRARY.findall(tool("readelf", "--dynamic", *files)))
    (runtime,) = (name for name in needed if name.startswith("libcudart"))
    imported += (f"{name}@{runtime}" for name in RUNTIME_FUNCTIONS.read_text().split())
    symbols = sorted(set(filter(_CUDA_FUNCTION.match, imported)))
    # Most symbols have their library's name as their version. A placeholder must not define
    # another's, since a C++ program may link it beside that real library.
    others = [each for each in symbols if each.partition("@")[2] not in needed]
    with tempfile.TemporaryDirectory() as scratch:
        source, script, compiled = (Path(scratch, x) for x in ("code.c", "versions", "code.o"))
        for name in needed:
            code, versions = _source([x for x in symbols if x.endswith(f"@{name}")] or others)
            source.write_text(code)
            script.write_text(versions)
            tool("gcc", "-c", "-fPIC", source, "-o", compiled)
            options = "-shared", "-s", f"-soname={name}", f"--version-script={script}"
            tool("ld", *options, compiled, "-o", libraries / name)


def _source(symbols: Iterable[str]) -> tuple[str, str]:
    """Returns C code that defines each `name` or `name@version`, and its version script."""
    code, versions = [], dict[str, list[str]]()
    for symbol in symbols:
        name, _, version = symbol.partition("@")
        if re.search("Error(String|Name)$", name):
            code.append(f'const char* {name}() {{ return "{_MESSAGE}"; }}')
        else:
            code.append(f"int {name}() {{ return {_CUDA_ERROR_NO_DEVICE}; }}")
        versions.setdefault(version or "unversioned", []).append(f"{name};")
    script = (f"{version} {{ {' '.join(names)} }};" for version, names in versions.items())
    return "\n".join(code), "\n".join(script)
