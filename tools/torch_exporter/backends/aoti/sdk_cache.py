"""Keeps what a compiler makes of the SDK alone, for a worker's later actions. No model gets in."""

import fcntl
import hashlib
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

_KEPT_SECONDS = 7 * 24 * 3600


class SdkCache:
    def __init__(self, folder: Path | None, parts: Sequence[Path], recipe: Path) -> None:
        """Entries depend on the SDK's folders in `parts`, and on the code in `recipe`."""
        self._folder = folder
        files = [*(part.parent / "identity" for part in parts), recipe] if folder else []
        self._identity = [file.read_text(encoding="utf-8") for file in files]

    def folder(self, key: Sequence[str], fill: Callable[[Path], None], otherwise: Path) -> Path:
        """Without a cache, it fills `otherwise`."""
        if not self._folder:
            fill(otherwise)
            return otherwise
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

    def folder_if_asked_before(
        self, key: Sequence[str], fill: Callable[[Path], None]
    ) -> Path | None:
        if not self._folder:
            return None
        if not (marker := self._entry(key).with_suffix(".lock")).exists():
            marker.touch()
            return None
        return self.folder(key, fill, otherwise=self._folder)

    def _entry(self, key: Sequence[str]) -> Path:
        assert self._folder
        self._folder.mkdir(parents=True, exist_ok=True)
        return (
            self._folder / hashlib.sha256(repr([*self._identity, *key]).encode()).hexdigest()[:32]
        )


def _remove_unused(folder: Path) -> None:
    """Each use writes its entry's lock anew."""
    for lock in folder.glob("*.lock"):
        if lock.stat().st_mtime < time.time() - _KEPT_SECONDS:
            shutil.rmtree(lock.with_suffix(""), ignore_errors=True)
