"""Detects a Python version, or a second torch, that conflicts with the SDK's.

It runs before torch is imported, and so must work on any Python.
"""

from __future__ import annotations

import importlib.metadata
import re
import sys
from collections.abc import Iterable


def require_one_sdk() -> None:
    for numpy in importlib.metadata.distributions(name="numpy"):
        if built_for := other_python(numpy):
            running = "{}.{}".format(*sys.version_info)
            raise ImportError(
                f"The SDK's wheels are for Python {built_for}, but this program runs on {running}. "
                "They exist for 3.11, 3.12 and 3.13. If your toolchain does not state its version, "
                f'call `torch_export.sdk(python_version = "{running}")` in MODULE.bazel.'
            )
    if problem := second_torch(importlib.metadata.distributions(name="torch")):
        raise ImportError(problem)


def second_torch(distributions: Iterable[importlib.metadata.Distribution]) -> str | None:
    """Returns an error message if the distributions hold more than one version of torch."""
    versions = sorted({each.version.partition("+")[0] for each in distributions})
    if len(versions) < 2:
        return None
    return (
        f"The deps bring torch {' and '.join(versions)}, but a process can hold only one. Give "
        "your requirements to `torch_export.sdk(lock = ...)` too, or take torch from @torch_sdk."
    )


def other_python(distribution: importlib.metadata.Distribution) -> str | None:
    """Returns the Python version that the wheel's native code is for, if not this one."""
    tags = re.findall(r"(?m)^Tag: cp3(\d+)-(\w+)-", distribution.read_text("WHEEL") or "")
    minor = sys.version_info[1]
    if not tags or any(int(n) == minor or (abi == "abi3" and int(n) < minor) for n, abi in tags):
        return None
    return f"3.{tags[0][0]}"
