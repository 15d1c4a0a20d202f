"""What a report knows of each back end. One that it does not know is still measured."""

import collections
import importlib
from collections.abc import Callable

from torch_artifacts.manifest import Manifest
from torch_report.results import Description
from torch_report.spans import Span

# The others run under torch's profiler. On a GPU that one sees every kernel, whoever launches it.
_WITH_OWN_PROFILER = ("executorch", "tvm")


def describe(manifest: Manifest) -> Description:
    size = sum(file.size for file in manifest.files)
    share = _graph_share(manifest)
    return Description(manifest.backend, manifest.precision, manifest.quantize, size, share)


def own_profiler(manifest: Manifest) -> Callable[..., list[Span]] | None:
    if manifest.backend not in _WITH_OWN_PROFILER or manifest.target.device != "cpu":
        return None
    record: Callable[..., list[Span]] = importlib.import_module(
        f"{__name__}.{manifest.backend}"
    ).record
    return record


def _graph_share(manifest: Manifest) -> float | None:
    details = manifest.details
    counts: collections.Counter[str] = collections.Counter()
    match manifest.backend:
        case "tvm":
            return 1  # Its build fails on an operator that it lacks.
        case "torch_package":
            return 0
        case "aoti" | "aoti_cuda":
            for each in details["operators"].values():
                counts.update(taken=each["compiled"], left=each["dispatched"])
        case "executorch":
            for each in details["operators"].values():
                counts["taken"] += sum(each["delegated"].values())
                counts["left"] += sum(each["portable"].values())
        case "tensorrt":
            for each in details["methods"].values():
                counts["taken"] += sum(sum(x["operators"].values()) for x in each["engines"])
                counts["left"] += sum(each["torch"].values())
    return counts["taken"] / counts.total() if counts.total() else None
