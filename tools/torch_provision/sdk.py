"""Builds the SDK's parts in the cache and links them into Bazel's repositories.

No file of a part names the folder that it was installed in. Every machine thus gets the same
bytes, which a shared action cache depends on.
"""

import argparse
import errno
import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from torch_provision import cache, conda, wheels
from torch_provision.host import LOCKS, run, say

PYTHON_LOCK = LOCKS / "conda" / "python.lock"
_RECORDED_PREFIX = Path("/torch_sdk")
# Bazel reads every file of an input folder when a cache is in use, so unused bulk costs time.
_UNUSED = (
    "conda-meta",
    "share/terminfo",
    "lib/python3.1",
    "share/man",
    "share/info",
    "libexec/gcc/*/*/cc1obj*",
    "*/sysroot/usr/lib64/locale",
    "*/sysroot/usr/share",
)


def python() -> Path:
    def fill(folder: Path) -> None:
        _install_conda(PYTHON_LOCK, folder)
        for stale in list(folder.rglob("__pycache__")):
            shutil.rmtree(stale)
        (library,) = folder.glob("lib/python3.*/os.py")
        _compile_bytecode(library.parent, folder / "bin" / "python3")

    return _part(PYTHON_LOCK, fill)


def native(lock: Path) -> Path:
    """Returns the installed folder of a compiler or of C++ libraries."""

    def fill(folder: Path) -> None:
        _install_conda(lock, folder)
        # conda's GCC gives whatever it links an absolute RPATH into the compiler's own folder.
        for specs in folder.glob("lib/gcc/*/*/specs"):
            _rewrite(specs, re.sub(r"%\{!static:-rpath [^}]*\}", "", specs.read_text()))
        # Through a sandbox's symlinks, ld cannot tell that these scripts are in the sysroot.
        for script in folder.glob("*/sysroot/usr/lib64/lib*.so"):
            if not script.is_symlink() and script.read_bytes().startswith(b"/* GNU ld script"):
                _rewrite(script, re.sub(r" (/(usr/)?lib)", r" =\1", script.read_text()))
        # Services ship this library, which is nine tenths debug information.
        for strip in folder.glob("bin/x86_64-*-strip"):
            library = (folder / "lib/libstdc++.so.6").resolve()
            run([strip, "--strip-debug", library, "-o", folder / "small"], failure="strip failed.")
            (folder / "small").replace(library)

    return _part(lock, fill)


def site_packages(lock: Path) -> Path:
    """Returns one flat folder of wheels, since torch finds NVIDIA's libraries by relative path."""

    def fill(folder: Path) -> None:
        interpreter = python() / "bin" / "python3"
        wheels.install(lock, folder, python=interpreter)
        # Console scripts start with the interpreter's absolute path.
        shutil.rmtree(folder / "bin", ignore_errors=True)
        for record in folder.glob("*.dist-info/RECORD"):
            _rewrite(record, re.sub(r"(?m)^(\.\./)*bin/.*\n", "", record.read_text()))
        say("Compiling bytecode")
        _compile_bytecode(folder, interpreter)

    return _part(lock, fill, PYTHON_LOCK)


def site_packages_312(lock: Path) -> Path:
    """Returns a folder of wheels for Python 3.12, which the GPU kit takes to its host."""

    def fill(folder: Path) -> None:
        wheels.install(lock, folder, python=python() / "bin" / "python3", python_version="3.12")

    return _part(lock, fill)


def _part(lock: Path, fill: Callable[[Path], None], *more_inputs: Path) -> Path:
    return cache.ensure(
        cache.location(f"sdk-{lock.stem}", lock, Path(__file__), *more_inputs), fill
    )


def _install_conda(lock: Path, folder: Path) -> None:
    conda.install(lock, folder, prefix=_RECORDED_PREFIX)
    for pattern in _UNUSED:
        for path in list(folder.glob(pattern)):
            if path.is_symlink() or path.is_file():
                path.unlink()
            else:
                shutil.rmtree(path)
    # With a disk or remote cache, Bazel refuses an input folder that holds a broken link.
    for path in list(folder.rglob("*")):
        if not path.exists():
            path.unlink()


def _compile_bytecode(folder: Path, interpreter: Path) -> None:
    # Some wheels hold templates named *.py that are not Python, so the result is not checked.
    # Hashes in place of timestamps keep the files valid wherever Bazel copies them.
    program = (
        "import compileall, py_compile, sys;"
        "compileall.compile_dir(sys.argv[1], quiet=2, workers=0, force=True, stripdir=sys.argv[1],"
        "invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)"
    )
    run(
        [interpreter, "-I", "-B", "-W", "ignore", "-c", program, folder],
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


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="provision.py sdk")
    installers = {"native": native, "wheels": site_packages, "wheels_312": site_packages_312}
    parser.add_argument("kind", choices=["python", *installers])
    parser.add_argument("lock", type=Path)
    parser.add_argument("destination", type=Path)
    options = parser.parse_args(arguments)
    part = python() if options.kind == "python" else installers[options.kind](options.lock)
    shutil.copytree(part, options.destination, symlinks=True, copy_function=_link_or_copy)
    options.destination.with_name("identity").write_text(f"{part.name}\n")
