"""Locks and installs wheels with uv. A lock is a requirements file with hashes."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch_provision import bootstrap, cache, pip_settings
from torch_provision.host import LOCKS, run, say

_ADVICE = "Check the network, or set PIP_INDEX_URL to a mirror of PyPI, or PIP_PROXY to a proxy."


def install(
    lock: Path,
    folder: Path,
    *,
    python: Path,
    architecture: str = "x86_64",
    download_cache: Path | None = None,
) -> None:
    say(f"Installing the wheels of {lock.name}")
    _uv(
        [
            "install",
            f"--python={python}",
            *([f"--cache-dir={download_cache}"] if download_cache else []),
            f"--target={folder}",
            "--no-deps",
            "--require-hashes",
            "-r",
            lock,
        ],
        failure=f"Could not install {lock.name}. {_ADVICE}",
        more_env=pip_settings.extra_indexes(),
        platform=f"{architecture}-{_manylinux(lock)}",
    )


def resolve(
    requirements: Sequence[Path],
    output: Path,
    *,
    python_version: str,
    constraints: Path | None = None,
    leave_out: Sequence[str] = (),
    with_dependencies: bool = True,
) -> None:
    """Writes a lock to `output`, keeping the versions that it already holds where they fit."""
    options = [f"--output-file={output}", "--generate-hashes", "--no-header", "--no-annotate"]
    options += [f"--excludes={LOCKS / 'wheels' / 'left_out.txt'}"]
    options += [f"--constraints={constraints}"] if constraints else []
    options += [f"--no-emit-package={name}" for name in leave_out]
    options += [] if with_dependencies else ["--no-deps"]
    _uv(
        ["compile", *requirements, f"--python-version={python_version}", *options],
        failure=f"Could not resolve {', '.join(path.name for path in requirements)}.",
        platform=f"x86_64-{_manylinux(requirements[0])}",
        more_env={},  # A lock must hold for everyone, and so comes from the one index.
    )


def package_names(lock_text: str) -> list[str]:
    return re.findall(r"^([\w.-]+)==", lock_text, flags=re.MULTILINE)


def is_cuda(package: str) -> bool:
    """Returns whether only a GPU needs this dependency of torch. own_lock.bzl has the same test."""
    return bool(re.match(r"cuda[-_]|nvidia[-_](cu|nccl|nv)|triton$", package, re.IGNORECASE))


def _manylinux(lock: Path) -> str:
    """Returns the newest glibc that a lock's wheels may need. Only Triton needs more than torch."""
    return "manylinux_2_35" if lock.stem == "triton_server" else "manylinux_2_28"


def _uv(
    arguments: Sequence[str | Path], *, failure: str, platform: str, more_env: Mapping[str, str]
) -> None:
    uv = bootstrap.installers() / "bin" / "uv"
    env = {"UV_SYSTEM_CERTS": "1", "UV_CACHE_DIR": str(cache.root() / "uv")}
    env |= pip_settings.index() | pip_settings.proxy() | dict(more_env)
    # Bazel's repositories link to these files, so they must not be symbolic links into uv's cache.
    env["UV_LINK_MODE"] = "hardlink"
    options = [
        f"--python-platform={platform}",
        "--only-binary=:all:",
        "--no-config",
        "--no-progress",
    ]
    run([uv, "pip", *arguments, *options], env=env, failure=failure, progress="Downloading ")
