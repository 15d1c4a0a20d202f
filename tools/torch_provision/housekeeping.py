"""`tools/cache`: shows what the cache holds, and removes what no current lock uses."""

import argparse
import contextlib
import fcntl
import shutil
from collections.abc import Sequence
from pathlib import Path

from torch_provision import cache
from torch_provision.host import ProvisionError, run

# The installers' own caches. Their files are hard links, which would keep a removed entry's space.
_DOWNLOADS = ("conda", "repodata", "torch", "uv")


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="tools/cache", description=__doc__)
    parser.add_argument("--prune", action="store_true", help="remove all that is not in use")
    prune, root = parser.parse_args(arguments).prune, cache.root()
    # Each entry has a work folder. The user may keep other files here, which are left alone.
    entries = [root / each.name for each in sorted(root.glob("work/*-" + "[0-9a-f]" * 16))]
    current = [each for each in entries if cache.is_current(each)]
    unused = [each for each in entries if each not in current]
    downloads = [root / name for name in _DOWNLOADS if entries]
    groups = {"in use": current, "unused": unused, "downloads": downloads}
    folders = {x: title for title, group in groups.items() for x in group if x.is_dir()}
    # du counts a file with several links once, for the first folder that has it.
    sizes = run(["du", "-sm", *folders], failure="du does not run.") if folders else ""
    megabytes = [int(line.split()[0]) for line in sizes.splitlines()]
    for (folder, title), size in zip(folders.items(), megabytes, strict=True):
        print(f"{size:7} MiB  {title:9}  {folder.name}")
    print(f"{sum(megabytes):7} MiB  in {root}")
    if prune:
        _remove(entries, unused, downloads)
        print("Removed all that is not in use. Output bases keep their own links to its files.")


def _remove(entries: Sequence[Path], unused: Sequence[Path], downloads: Sequence[Path]) -> None:
    with contextlib.ExitStack() as locks:
        for entry in entries:
            lock = locks.enter_context((cache.work_folder(entry) / "lock").open("w"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ProvisionError(f"{entry.name} is being installed. Try again later.") from None
        for entry in unused:
            # An entry that an interruption leaves half removed must not look whole.
            if entry.is_dir():
                removed = cache.work_folder(entry) / "partial-old"
                shutil.rmtree(removed, ignore_errors=True)
                entry.rename(removed)
        for entry in entries:
            for partial in cache.work_folder(entry).glob("partial-*"):
                shutil.rmtree(partial)
        for folder in filter(Path.is_dir, downloads):
            shutil.rmtree(folder)
