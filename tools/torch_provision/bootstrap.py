"""Installs the installers with the host's pip: py-rattler for conda-forge and uv for wheels."""

import sys
from pathlib import Path

from torch_provision import cache
from torch_provision.host import LOCKS, run, say

LOCK = LOCKS / "bootstrap.lock"


def installers() -> Path:
    """Returns a folder that holds the `rattler` package and `bin/uv`."""
    return cache.ensure(cache.location("installers", LOCK), _install)


def _install(folder: Path) -> None:
    say("Installing py-rattler and uv with pip")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    run(
        [*pip, "--only-binary=:all:", "--require-hashes", "--target", folder, "-r", LOCK],
        env={"PIP_USER": "0", "PIP_REQUIRE_VIRTUALENV": "0"},
        failure="pip could not install the installers. Set PIP_INDEX_URL to a mirror of PyPI.",
    )
