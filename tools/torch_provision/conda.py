"""Locks and installs conda-forge packages. A lock has a line `subdir/file sha256` for each."""

import asyncio
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch_provision import bootstrap, cache, pip_settings
from torch_provision.host import ProvisionError, say

# The oldest system that the locks must run on; torch's wheels need the same.
_OLDEST_SYSTEM = {"__glibc": "2.28", "__linux": "4.18", "__unix": "0"}
_TRIES = 3  # rattler itself does not repeat a download that is cut off.
_LOCK_LINE = re.compile(
    r"(?P<subdir>[\w-]+)/(?P<file>(?P<name>\S+)-(?P<version>[^-]+)-(?P<build>[^-]+)"
    r"\.(conda|tar\.bz2)) (?P<sha256>[0-9a-f]{64})"
)

# Unused files fill the cache, and Bazel reads every file of an input folder.
_UNUSED = (
    "conda-meta",
    "fonts",
    "lib/python3.1",
    "lib/gcc/*/*/plugin",
    "lib/jvm/jmods",
    "lib/jvm/lib/fonts",
    "lib/jvm/lib/server/classes_nocoops.jsa",
    "lib/jvm/lib/src.zip",
    "lib/libharfbuzz*",
    "libexec/gcc/*/*/cc1obj*",
    *(f"share/{name}" for name in ("doc", "gir-1.0", "info", "locale", "man", "terminfo")),
    "*/sysroot/usr/lib64/locale",
    "*/sysroot/usr/share",
)


def install(lock: Path, folder: Path, *, prefix: Path) -> None:
    """Installs into `folder`, writing `prefix` wherever a package records its own location."""
    downloads = folder / "downloads"
    _link_packages(lock, folder, prefix, downloads)
    for path in [downloads, *(each for pattern in _UNUSED for each in folder.glob(pattern))]:
        if path.is_symlink() or path.is_file():
            path.unlink()
        else:
            shutil.rmtree(path)
    # With a disk or remote cache, Bazel refuses an input folder that holds a broken link.
    for path in list(folder.rglob("*")):
        if not path.exists():
            path.unlink()


def _link_packages(lock: Path, folder: Path, prefix: Path, downloads: Path) -> None:
    rattler = _rattler()
    records = _read_lock(lock)

    class Progress(rattler.InstallerReporter):  # type: ignore[name-defined,misc]
        started = 0

        def on_link_start(self, operation: int, package_name: str) -> int:
            self.started += 1
            say(f"  [{self.started}/{len(records)}] {package_name}")
            return operation

    def attempt() -> Any:
        return rattler.install(
            records,
            folder,
            cache_dir=downloads,
            alternative_target_prefix=prefix,
            reporter=Progress(),
            client=rattler.Client.default_client(),
        )

    for tries_left in reversed(range(_TRIES)):
        try:
            asyncio.run(attempt())
            return
        except Exception as error:
            if not tries_left:
                raise ProvisionError(
                    f"Could not install {lock.name} from {_channel().base_url}: {error}\n"
                    "Check the network, or set CONDA_CHANNEL_ALIAS to a mirror."
                ) from error
            say("The download failed. Trying again")


def environment(lock: Path, title: str) -> Path:
    """Returns a folder in the cache with the lock's packages, ready to run from there."""
    entry = cache.location(lock.stem, lock)

    def fill(folder: Path) -> None:
        say(f"Installing {title} from conda-forge into {entry}")
        install(lock, folder, prefix=entry)
        shutil.rmtree(folder / "include", ignore_errors=True)

    return cache.ensure(entry, fill)


def solve(specs: Sequence[str], *, keep: Path | None, leave_out: Sequence[str]) -> str:
    """Returns the text of a lock for the specs, which prefers the packages in the lock `keep`.

    Each `name=version` in `leave_out` counts as installed already.
    """
    rattler = _rattler()
    system = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in [*_OLDEST_SYSTEM.items(), *(each.split("=") for each in leave_out)]
    ]
    gateway = rattler.Gateway(cache_dir=cache.root() / "repodata")
    platforms = ["linux-64", "noarch"]

    async def resolve() -> Any:
        old = _read_lock(keep) if keep else []
        # The solver needs each kept package's dependencies, which only the channel lists.
        names = [each.name.normalized for each in old]
        found = await gateway.query([_channel()], platforms, names, recursive=False) if old else []
        wanted = {each.file_name for each in old}
        return await rattler.solve(
            [_channel()],
            specs,
            gateway=gateway,
            platforms=platforms,
            virtual_packages=system,
            locked_packages=[each for part in found for each in part if each.file_name in wanted],
        )

    try:
        records = asyncio.run(resolve())
    except Exception as error:
        raise ProvisionError(f"conda-forge cannot provide {', '.join(specs)}: {error}") from error
    lines = (f"{each.subdir}/{each.file_name} {each.sha256.hex()}\n" for each in records)
    return "".join(sorted(lines))


def _read_lock(lock: Path) -> list[Any]:
    rattler = _rattler()
    channel = _channel().base_url
    records = []
    for number, line in enumerate(lock.read_text().splitlines(), 1):
        if line.startswith("#"):
            continue
        entry = _LOCK_LINE.fullmatch(line)
        if not entry:
            raise ProvisionError(f"{lock}:{number} is damaged. Restore it from version control.")
        package = rattler.PackageRecord(
            entry["name"],
            entry["version"],
            rattler.BuildString(entry["build"]),
            0,
            entry["subdir"],
            sha256=bytes.fromhex(entry["sha256"]),
        )
        address = f"{channel}{entry['subdir']}/{entry['file']}"
        records.append(rattler.RepoDataRecord(package, entry["file"], address, channel))
    return records


def _channel() -> Any:
    rattler = _rattler()
    mirror = os.environ.get("CONDA_CHANNEL_ALIAS")
    try:
        config = rattler.ChannelConfig(mirror.strip().rstrip("/") + "/") if mirror else None
        return rattler.Channel("conda-forge", config)
    except Exception as error:
        raise ProvisionError(
            f"CONDA_CHANNEL_ALIAS is not the address of a mirror: {error}"
        ) from None


def _rattler() -> Any:
    folder = str(bootstrap.installers())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    for name, url in pip_settings.proxy().items():
        os.environ.setdefault(name, url)
    import rattler

    return rattler
