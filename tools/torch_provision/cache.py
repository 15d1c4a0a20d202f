"""The user's cache: folders that are named by a hash of their inputs, and created atomically."""

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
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
    """Returns the path of the entry that is made from these files and strings."""
    digest = hashlib.sha256()
    for item in inputs:
        content = item.read_bytes() if isinstance(item, Path) else item.encode()
        digest.update(hashlib.sha256(content).digest())
    return root() / f"{name}-{digest.hexdigest()[:16]}"


def ensure(entry: Path, fill: Callable[[Path], object]) -> Path:
    """Returns the entry, which it first makes if need be by calling `fill` on an empty folder."""
    if entry.is_dir():
        return entry
    work = entry.parent / "work" / entry.name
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
