"""Optional support for each back end, in a module named after the manifest's `backend`.

`graph_share(details)` returns the fraction of the operators that the back end compiled, given the
manifest's `details`. `profile(runner, inputs, calls)` replaces torch's profiler on the CPU.
"""

import importlib
import pkgutil
from typing import Any


def find_hook(backend: str, name: str) -> Any:
    """Returns the function of that name from the back end's module, or None if there is none."""
    if all(each.name != backend for each in pkgutil.iter_modules(__path__)):
        return None
    return getattr(importlib.import_module(f"{__name__}.{backend}"), name, None)


def share(compiled: int, fallback: int) -> float | None:
    return compiled / (compiled + fallback) if compiled + fallback else None
