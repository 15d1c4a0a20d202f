"""One row of the sweep: a small model with random weights, its inputs, and its natural dims."""

import dataclasses
from collections.abc import Callable, Mapping

ALL = {}
BATCH = {"batch": (1, 2, 4)}
TEXT = BATCH | {"seq": (1, 7, 48)}


@dataclasses.dataclass(frozen=True)
class Architecture:
    family: str
    library: str
    make: Callable
    inputs: Callable  # It takes the dims as keywords.
    dims: Mapping


def add(name, *fields):
    assert name not in ALL
    ALL[name] = Architecture(*fields)


def source_of(name):
    """Returns the text of a model's main file."""
    row = f"ALL[{name!r}]"
    return f"\nfrom architecture import ALL\nModel, get_inputs = {row}.make, {row}.inputs"
