"""Caches compiler outputs that depend only on the SDK, and never on a model, between actions."""

import fcntl
import hashlib
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

_MAX_AGE_SECONDS = 7 * 24 * 3600


class SdkCache:
    def __init__(self, folder: Path | None, sdks: Sequence[Path], script: Path) -> None:
        """Keys each entry on the SDK folders in `sdks`, and on the `script` that fills it."""
        self._folder = folder
        files = [*(sdk.parent / "identity" for sdk in sdks), script] if folder else []
        # Outside Bazel there are no `identity` files, and the folder lasts for one command only.
        self._identity = [file.read_text(encoding="utf-8") for file in files if file.exists()]

    def folder(self, key: Sequence[str], fill: Callable[[Path], None], fallback: Path) -> Path:
        """Returns the entry for `key`, filled if it is new. Without a cache, fills `fallback`."""
        if not self._folder:
            fill(fallback)
            return fallback
        entry = self._entry(key)
        with entry.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (entry / "complete").exists():
                _remove_unused(self._folder)
                shutil.rmtree(entry, ignore_errors=True)
                entry.mkdir()
                fill(entry)
                (entry / "complete").touch()
        return entry

    def folder_on_second_use(self, key: Sequence[str], fill: Callable[[Path], None]) -> Path | None:
        """Works like `folder`, but returns None for a key that has not been seen before."""
        if not self._folder:
            return None
        if not (marker := self._entry(key).with_suffix(".lock")).exists():
            marker.touch()
            return None
        return self.folder(key, fill, fallback=self._folder)

    def _entry(self, key: Sequence[str]) -> Path:
        assert self._folder
        self._folder.mkdir(parents=True, exist_ok=True)
        digest = hashlib.sha256(repr([*self._identity, *key]).encode()).hexdigest()
        return self._folder / digest[:32]


def _remove_unused(folder: Path) -> None:
    """Deletes old entries. An entry's age is that of its lock file, which each use rewrites."""
    for lock in folder.glob("*.lock"):
        if lock.stat().st_mtime < time.time() - _MAX_AGE_SECONDS:
            shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
