"""Matches the rules' `keep_float`, which names the submodules that `quantize` leaves alone."""

import difflib
import fnmatch
import itertools
from collections.abc import Mapping
from typing import Any

from torch_exporter.capture.graph import Graph, all_nodes, submodule_of
from torch_exporter.errors import ExportError


def applies_to(settings: Mapping[str, Any], submodule: str) -> bool:
    """Returns whether a pattern matches the submodule, or one that it lies in."""
    patterns = settings.get("keep_float", ())
    return any(_matches(path, each) for each in patterns for path in _with_parents(submodule))


def require_matches(settings: Mapping[str, Any], graph: Graph) -> None:
    """Raises ExportError if a pattern matches no submodule, as a misspelt one would not."""
    for pattern in settings.get("keep_float", ()):
        nodes = (x for each in graph.methods.values() for x in all_nodes(each.program.graph_module))
        paths = {path for node in nodes for path in _with_parents(submodule_of(node))}
        if not any(_matches(path, pattern) for path in paths):
            closest = ", ".join(difflib.get_close_matches(pattern, sorted(paths - {""}), cutoff=0))
            raise ExportError(
                f"`keep_float`: '{pattern}' matches no submodule that the model calls. "
                f"Use the names of `named_modules()`. The closest are: {closest or 'none'}."
            )


def _matches(path: str, pattern: str) -> bool:
    return path == pattern or fnmatch.fnmatchcase(path, pattern)


def _with_parents(submodule: str) -> list[str]:
    return list(itertools.accumulate(submodule.split("."), "{}.{}".format))
