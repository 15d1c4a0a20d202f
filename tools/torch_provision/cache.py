"""The user's cache: folders that are named by a hash of their inputs, and created atomically."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from torch_provision.host import ProvisionError, say


def root() -> Path:
    chosen = os.environ.get("TORCH_EXPORT_CACHE")
    if chosen:
        return Path(chosen).absolute()
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if not os.path.isabs(caches):
        raise ProvisionError("This user has no home folder. Set TORCH_EXPORT_CACHE to a folder.")
    return Path(caches) / "rules_torch_export"


def location(name: str, *inputs: Path | str) -> Path:
    """Returns the path of the entry that is made from these files and strings.

    It also records the inputs, by which `is_current` later tells whether anything uses the entry.
    """
    entry = root() / f"{name}-{digest(inputs)}"
    listed = json.dumps(
        [(True, str(x.absolute())) if isinstance(x, Path) else (False, x) for x in inputs]
    )
    record = work_folder(entry) / f"inputs-{digest([listed])}.json"
    with contextlib.suppress(OSError):  # A complete cache may be read-only.
        record.parent.mkdir(parents=True, exist_ok=True)
        with record.open("x") as file:
            file.write(listed)
    return entry


def is_current(entry: Path) -> bool:
    """Returns whether a checkout or workspace still has the files that the entry is made from."""
    for record in work_folder(entry).glob("inputs-*.json"):
        with contextlib.suppress(OSError, ValueError):
            inputs = [Path(x) if is_file else x for is_file, x in json.loads(record.read_bytes())]
            if entry.name.endswith(digest(inputs)):
                return True
    return False


def work_folder(entry: Path) -> Path:
    return entry.parent / "work" / entry.name


def digest(inputs: Sequence[Path | str]) -> str:
    whole = hashlib.sha256()
    for item in inputs:
        content = item.read_bytes() if isinstance(item, Path) else item.encode()
        whole.update(hashlib.sha256(content).digest())
    return whole.hexdigest()[:16]


def ensure(entry: Path, fill: Callable[[Path], object]) -> Path:
    """Returns the entry, which it first makes if need be by calling `fill` on an empty folder."""
    if entry.is_dir():
        return entry
    work = work_folder(entry)
    try:
        work.mkdir(parents=True, exist_ok=True)
        lock = (work / "lock").open("w")
    except OSError as error:
        raise ProvisionError(
            f"Cannot write to the cache: {error}. Set TORCH_EXPORT_CACHE to a writable folder."
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another process to install {entry.name}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if entry.is_dir():
            return entry
        for abandoned in work.glob("partial-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        # The name is new each time, since a killed installer's child may still write to the old.
        partial = Path(tempfile.mkdtemp(prefix="partial-", dir=work))
        try:
            partial.chmod(0o755)
            fill(partial)
            partial.rename(entry)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return entry
