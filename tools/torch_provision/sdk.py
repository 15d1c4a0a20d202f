"""Builds the SDK's parts in the cache and links them into Bazel's repositories.

No file of a part names the folder that it was installed in. Every machine thus gets the same
bytes, which a shared action cache depends on.
"""

import argparse
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from torch_provision import cache, conda, cuda_placeholders, elf, wheels
from torch_provision.host import LOCKS, PYTHON_VERSIONS, run, say

_RECORDED_PREFIX = Path("/torch_sdk")
_TORCH_ENTRY = re.compile(r"(?mi)^torch[=\[ @].*\n(?: .*\n)*")  # Each platform may have its own.
_COMPILER_LOCK = LOCKS / "conda" / "compiler.lock"
# Besides its own lock, these decide a part's bytes. part.bzl watches the same files.
_INPUTS = (
    _COMPILER_LOCK,
    Path(__file__),
    cuda_placeholders.RUNTIME_FUNCTIONS,
    *(Path(str(module.__file__)) for module in (conda, cuda_placeholders, elf)),
)


def python(version: str = PYTHON_VERSIONS[0]) -> Path:
    def fill(folder: Path) -> None:
        conda.install(_python_lock(version), folder, prefix=_RECORDED_PREFIX)
        _strip_debug_information(folder, compiler=native(_COMPILER_LOCK))
        for stale in list(folder.rglob("__pycache__")):
            shutil.rmtree(stale)
        _compile_bytecode(folder / f"lib/python{version}", python_home=folder)

    return _part(_python_lock(version), fill)


def native(lock: Path) -> Path:
    """Returns the installed folder of a compiler or of C++ libraries."""

    def fill(folder: Path) -> None:
        conda.install(lock, folder, prefix=_RECORDED_PREFIX)
        # conda's GCC gives whatever it links an absolute RPATH into the compiler's own folder.
        for specs in folder.glob("lib/gcc/*/*/specs"):
            _rewrite(specs, re.sub(r"%\{!static:-rpath [^}]*\}", "", specs.read_text()))
        # Through a sandbox's symlinks, ld cannot tell that these scripts are in the sysroot.
        for script in folder.glob("*/sysroot/usr/lib64/lib*.so"):
            if not script.is_symlink() and script.read_bytes().startswith(b"/* GNU ld script"):
                _rewrite(script, re.sub(r" (/(usr/)?lib)", r" =\1", script.read_text()))
        if lock == _COMPILER_LOCK:
            _strip_debug_information(folder, compiler=folder)

    return _part(lock, fill)


def site_packages(lock: Path, version: str = PYTHON_VERSIONS[0]) -> Path:
    """Returns one flat folder of wheels, since torch finds NVIDIA's libraries by relative path.

    A torch that comes without those libraries is made to run without them.
    """

    def fill(folder: Path) -> None:
        text = lock.read_text()
        torch = "".join(_TORCH_ENTRY.findall(text))
        if not torch or any(map(wheels.is_cuda, wheels.package_names(text))):
            _install_wheels(lock, folder, version)
            _compile_bytecode(folder, python(version))
            return
        with tempfile.TemporaryDirectory() as scratch:
            (others := Path(scratch, lock.name)).write_text(_TORCH_ENTRY.sub("", text))
            _install_wheels(others, folder, version)
        _compile_bytecode(folder, python(version))
        options = "".join(re.findall(r"(?m)^-.*\n", text))
        _link_tree(_torch_without_cuda(options + torch, version), folder)

    return _part(lock, fill, _python_lock(version))


def _torch_without_cuda(requirement: str, version: str) -> Path:
    """Returns a folder with torch alone. It is kept instead of uv's copy, which has GPU code."""

    def fill(folder: Path) -> None:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            (lock := Path(scratch, "torch.lock")).write_text(requirement)
            _install_wheels(lock, folder, version, download_cache=Path(scratch, "uv"))
        for pattern in "torch/bin/protoc*", "torch/bin/test_*":
            for program in folder.glob(pattern):
                program.unlink()
        cuda_placeholders.replace_cuda(folder / "torch", native(_COMPILER_LOCK))
        _compile_bytecode(folder, python(version))

    name = cache.digest([requirement, _python_lock(version), *_INPUTS])
    return cache.ensure(cache.root() / "torch" / name, fill)


def _install_wheels(
    lock: Path, folder: Path, version: str, download_cache: Path | None = None
) -> None:
    interpreter = python(version) / "bin" / "python3"
    wheels.install(lock, folder, python=interpreter, download_cache=download_cache)
    # Console scripts start with the interpreter's absolute path.
    shutil.rmtree(folder / "bin", ignore_errors=True)
    for record in folder.glob("*.dist-info/RECORD"):
        _rewrite(record, re.sub(r"(?m)^(\.\./)*bin/.*\n", "", record.read_text()))
    (folder / ".lock").unlink(missing_ok=True)


def _python_lock(version: str) -> Path:
    return LOCKS / "conda" / f"python_{version}.lock"


def _part(lock: Path, fill: Callable[[Path], None], *more_inputs: Path) -> Path:
    return cache.ensure(cache.location(f"sdk-{lock.stem}", lock, *_INPUTS, *more_inputs), fill)


def _strip_debug_information(folder: Path, compiler: Path) -> None:
    """It is most of these files, which fill the cache and which services ship."""
    patterns = "bin/python3.*", "lib/**/*.so*", "lib/gcc/**/*.a"
    for path in {each.resolve() for pattern in patterns for each in folder.glob(pattern)}:
        if path.stat().st_size > 2**20:
            strip, small = compiler / "bin/x86_64-conda-linux-gnu-strip", folder / "small"
            run([strip, "--strip-debug", "-D", path, "-o", small], failure="strip failed.")
            small.replace(path)


def _compile_bytecode(folder: Path, python_home: Path) -> None:
    say("Compiling bytecode")
    # Some wheels hold templates named *.py that are not Python, so the result is not checked.
    # Hashes in place of timestamps keep the files valid wherever Bazel copies them.
    program = (
        "import compileall, py_compile, sys;"
        "compileall.compile_dir(sys.argv[1], quiet=2, workers=0, force=True, stripdir=sys.argv[1],"
        "invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)"
    )
    run(
        [python_home / "bin/python3", "-I", "-B", "-W", "ignore", "-c", program, folder],
        failure="The SDK's Python does not run here. It needs glibc 2.28 or later.",
    )


def _rewrite(path: Path, text: str) -> None:
    path.unlink()  # It may be a hard link into an installer's cache.
    path.write_text(text)


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.EMLINK):
            raise
        shutil.copy2(source, destination)


def _link_tree(source: Path, destination: Path) -> None:
    shutil.copytree(
        source, destination, symlinks=True, copy_function=_link_or_copy, dirs_exist_ok=True
    )


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="provision.py sdk")
    parser.add_argument("kind", choices=["native", "python", "wheels"])
    parser.add_argument("lock", type=Path)
    parser.add_argument("destination", type=Path)
    parser.add_argument("--python", choices=PYTHON_VERSIONS, default=PYTHON_VERSIONS[0])
    options = parser.parse_args(arguments)
    if options.kind == "wheels":
        part = site_packages(options.lock, options.python)
    else:
        part = python(options.python) if options.kind == "python" else native(options.lock)
    _link_tree(part, options.destination)
    options.destination.with_name("identity").write_text(f"{part.name}\n")
