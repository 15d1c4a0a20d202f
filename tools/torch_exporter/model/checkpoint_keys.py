"""Finds the model's name for each key of a checkpoint."""

import collections
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch_exporter.errors import ExportError, listing

# DataParallel, DistributedDataParallel and torch.compile keep the wrapped module under these names.
_WRAPPERS = ("module", "_orig_mod")


def model_names(
    saved: Iterable[str], wanted: Collection[str], renames: Mapping[str, str]
) -> dict[str, str]:
    """Maps each key of the checkpoint to the model's name for it, or else leaves it as it is."""
    names = {key: key for key in saved}
    for old, new in renames.items():
        if not any(f".{old}." in f".{name}." for name in names.values()):
            raise ExportError(f"`rename_keys`: no key of the checkpoint has the part '{old}'.")
        names = {key: _renamed(name, {old: new}) for key, name in names.items()}
    if clashes := [keys for keys in _grouped(names).values() if len(keys) > 1]:
        raise ExportError(listing("`rename_keys` gives one name to", map(" and ".join, clashes)))
    return _matched(_without_common_wrappers(names, wanted), wanted)


def by_module(
    metadata: Mapping[str, Any], modules: Iterable[str], renames: Mapping[str, str]
) -> dict[str, Any]:
    """Returns the checkpoint's metadata for each module, under the model's name for it."""
    # The longest name comes last and wins, so a module's metadata overrides its wrapper's.
    bare = {_unwrapped(f"{_renamed(x, renames)}."): metadata[x] for x in sorted(metadata, key=len)}
    return {name: bare[key] for name in modules if (key := _unwrapped(f"{name}.")) in bare}


def _renamed(name: str, renames: Mapping[str, str]) -> str:
    for old, new in renames.items():
        name = f".{name}.".replace(f".{old}.", f".{new}." if new else ".")[1:-1]
    return name


def _without_common_wrappers(names: dict[str, str], wanted: Collection[str]) -> dict[str, str]:
    """Strips wrappers that prefix every key, even if some then differ: hooks may rename those."""
    bare = names
    while bare and not any(name in wanted for name in bare.values()):
        first, *others = {name.partition(".")[0] for name in bare.values()}
        if others or first not in _WRAPPERS:
            return names
        bare = {key: name.partition(".")[2] for key, name in bare.items()}
    return bare


def _matched(names: dict[str, str], wanted: Collection[str]) -> dict[str, str]:
    """Pairs names that differ only in wrappers, at any depth, where the pairing is unambiguous."""
    ours = _grouped({name: _unwrapped(name) for name in wanted})
    theirs = _grouped({key: _unwrapped(name) for key, name in names.items()})
    return names | {
        keys[0]: ours[bare][0]
        for bare, keys in theirs.items()
        if len(keys) == len(ours.get(bare, ())) == 1
    }


def _unwrapped(name: str) -> str:
    *modules, tensor = name.split(".")
    return ".".join([*(each for each in modules if each not in (*_WRAPPERS, "")), tensor])


def _grouped(pairs: Mapping[str, str]) -> dict[str, list[str]]:
    """Returns the keys that have each value."""
    keys = collections.defaultdict(list)
    for key, value in pairs.items():
        keys[value].append(key)
    return keys
