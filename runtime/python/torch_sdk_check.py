"""Detects a Python version, or a second torch, that conflicts with the SDK's.

It runs before torch is imported, and so must work on any Python.
"""

from __future__ import annotations

import importlib.metadata
import re
import sys
from collections.abc import Iterable

SDK_PYTHON = (3, 11)


def require_one_sdk() -> None:
    if sys.version_info[:2] != SDK_PYTHON:
        raise ImportError(
            "The SDK's wheels are for Python {}.{}, but this program runs on {}.{}. Give it a "
            "toolchain of that version.".format(*SDK_PYTHON, *sys.version_info[:2])
        )
    if problem := second_torch(importlib.metadata.distributions(name="torch")):
        raise ImportError(problem)


def second_torch(distributions: Iterable[importlib.metadata.Distribution]) -> str | None:
    """Returns an error message if the distributions hold more than one version of torch."""
    versions = sorted({each.version for each in distributions})
    if len(versions) < 2:
        return None
    return (
        f"The deps bring torch {' and '.join(versions)}, but a process can hold only one. Take it "
        "from @torch_sdk, and choose its release with `torch_export.sdk(lock = ...)`."
    )


def other_python(distribution: importlib.metadata.Distribution) -> str | None:
    """Returns an error message if the wheel's native code is for another Python version."""
    tags = re.findall(r"(?m)^Tag: cp3(\d+)-(\w+)-", distribution.read_text("WHEEL") or "")
    minor = sys.version_info[1]
    if not tags or any(int(n) == minor or (abi == "abi3" and int(n) < minor) for n, abi in tags):
        return None
    return (
        f"The deps bring {distribution.name} for Python 3.{tags[0][0]}, but the SDK has 3.{minor}. "
        "Lock it for that version, or add it to the lock of `torch_export.sdk`."
    )
