"""Finds where to cut a dim's range, so that each part can have a graph of its own."""

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence

from torch_artifacts.signature import Dim
from torch_exporter.errors import ExportError

MAX_VARIANTS = 16  # Of one method. Each is compiled separately.
Sizes = Mapping[str, int]


@dataclasses.dataclass(frozen=True)
class Cut:
    dim: str
    starts: Sequence[int]  # The sizes at which a new part begins.
    is_specialization: bool = False  # Whether tracing fixed the dim at the size that it was given.

    def parts(self, dims: Mapping[str, Dim]) -> list[dict[str, Dim]]:
        """Returns the dims once for each part of the range."""
        whole = dims[self.dim]
        inside = sorted({start for start in self.starts if whole.min < start <= whole.max})
        bounds = itertools.pairwise([whole.min, *inside, whole.max + 1])
        return [{**dims, self.dim: within(whole, low, high - 1)} for low, high in bounds]


class RangeError(ExportError):
    """A graph is wrong for some sizes. Cutting the range as `cut` says may mend that."""

    def __init__(self, message: str, cut: Cut | None) -> None:
        super().__init__(message)
        self.cut = cut


def is_hopeless(cuts: Sequence[Cut], dims: Mapping[str, Dim]) -> bool:
    """Whether these cuts show that a dim needs a graph for each size, and has too many sizes.

    Code that fixes a dim at two sizes, as a Python loop over it does, will fix it at all.
    """
    fixed = collections.Counter(cut.dim for cut in cuts if cut.is_specialization)
    return any(n > 1 and dims[x].max - dims[x].min >= MAX_VARIANTS for x, n in fixed.items())


def within(dim: Dim, low: int, high: int) -> Dim:
    """Returns the part of the range from `low` to `high`. If there is none, min exceeds max."""
    low, high = max(dim.min, low), min(dim.max, high)
    return Dim(low, min(max(dim.typical, low), high), high)


def find(
    holds: Callable[[Sizes], bool],
    failing: Sizes,
    passing: Sizes,
    dims: Mapping[str, Dim],
    nearby: int = 0,
) -> Cut | None:
    """Returns a cut between the two sets of sizes, along a dim that decides whether `holds`.

    It also tries that many sizes on either side of both, and so notices a condition that repeats.
    """
    point = dict(failing)
    for name in (name for name in failing if failing[name] != passing[name]):
        point[name] = passing[name]
        if holds(point):
            break
    else:
        return None
    ends = (within(dims[name], x[name] - nearby, x[name] + nearby) for x in (failing, passing))
    sizes = sorted({size for each in ends for size in range(each.min, each.max + 1)})

    def holds_at(size: int) -> bool:
        return holds(point | {name: size})

    def first_change(low: int, high: int) -> int:
        at_low = holds_at(low)
        return bisect.bisect_left(range(high), True, low + 1, key=lambda x: holds_at(x) != at_low)

    verdicts = {size: holds_at(size) for size in sizes}
    pairs = (pair for pair in itertools.pairwise(sizes) if verdicts[pair[0]] != verdicts[pair[1]])
    return Cut(name, list(itertools.starmap(first_change, pairs)))
