"""Locks and installs wheels with uv. A lock is a requirements file with hashes."""

import functools
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from torch_provision import bootstrap, cache
from torch_provision.host import LOCKS, run


def install(
    lock: Path,
    folder: Path,
    *,
    python: Path,
    architecture: str = "x86_64",
    python_version: str = "",
) -> None:
    _uv(
        [
            "install",
            f"--python={python}",
            *([f"--python-version={python_version}"] if python_version else []),
            f"--target={folder}",
            "--no-deps",
            "--require-hashes",
            "-r",
            lock,
        ],
        failure=f"Could not install {lock.name}. Check the network and pip's index-url.",
        architecture=architecture,
    )


def resolve(
    requirements: Sequence[Path],
    output: Path,
    *,
    python_version: str,
    constraints: Path | None = None,
    leave_out: Sequence[str] = (),
) -> None:
    """Writes a lock to `output`, keeping the versions that it already holds where they fit."""
    options = [f"--output-file={output}", "--generate-hashes", "--no-header", "--no-annotate"]
    options += [f"--excludes={LOCKS / 'wheels' / 'left_out.txt'}"]
    options += [f"--constraints={constraints}"] if constraints else []
    options += [f"--no-emit-package={name}" for name in leave_out]
    _uv(
        ["compile", *requirements, f"--python-version={python_version}", *options],
        failure=f"Could not resolve {', '.join(path.name for path in requirements)}.",
    )


def package_names(lock: Path) -> list[str]:
    return re.findall(r"^([\w.-]+)==", lock.read_text(), flags=re.MULTILINE)


def _uv(arguments: Sequence[str | Path], *, failure: str, architecture: str = "x86_64") -> None:
    uv = bootstrap.installers() / "bin" / "uv"
    env = {"UV_SYSTEM_CERTS": "1", "UV_CACHE_DIR": str(cache.root() / "uv"), **_pip_index()}
    # Bazel's repositories link to these files, so they must not be symbolic links into uv's cache.
    env["UV_LINK_MODE"] = "hardlink"
    platform = f"--python-platform={architecture}-manylinux_2_28"
    options = [platform, "--only-binary=:all:", "--no-config", "--quiet"]
    run([uv, "pip", *arguments, *options], env=env, failure=failure)


@functools.cache
def _pip_index() -> dict[str, str]:
    """Returns the variable that points uv at pip's index, since uv ignores pip's settings."""
    if os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL"):
        return {}
    listing = run([sys.executable, "-m", "pip", "config", "list"], failure="pip does not run.")
    indexes = dict(re.findall(r"^(\S+)\.index-url='(.*)'$", listing, flags=re.MULTILINE))
    for section in (":env:", "install", "global"):
        if section in indexes:
            return {"UV_DEFAULT_INDEX": indexes[section]}
    return {}
