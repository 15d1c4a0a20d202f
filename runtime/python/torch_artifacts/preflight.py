"""The checks that run before any of an artifact's code does. Each raises LoadError."""

import platform
import re
from collections.abc import Sequence
from pathlib import Path

from torch_artifacts import gpu
from torch_artifacts.errors import LoadError
from torch_artifacts.manifest import ANY, Manifest, Target, sha256_of

_COPY_AGAIN = "It is damaged, or from another build. Copy the artifact and its manifest together."


def check_files(manifest: Manifest, folder: Path, *, digests: bool) -> None:
    for file in manifest.files:
        path = folder / file.name
        try:
            size = path.stat().st_size
            if size != file.size:
                raise LoadError(
                    f"{path} has {size} bytes, but its manifest says {file.size}. {_COPY_AGAIN}"
                )
            if digests and sha256_of(path) != file.sha256:
                raise LoadError(f"{path} does not match its manifest's SHA-256. {_COPY_AGAIN}")
        except OSError as error:
            raise LoadError(
                f"Cannot read {path}: {error.strerror}. Keep it beside its manifest."
            ) from error


def check_hardware(target: Target, device: str | None) -> str:
    """Checks that this machine can run the target, and returns the device to run on."""
    asked = re.fullmatch(r"(cpu)|(cuda)(?::([0-9]{1,2}))?", device or target.device)
    if not asked or (asked[1] or asked[2]) != target.device:
        raise LoadError(f"The artifact was built for device '{target.device}', not '{device}'.")
    if target.architecture not in (ANY, platform.machine()):
        raise LoadError(
            f"The artifact was built for {target.architecture}, not {platform.machine()}."
        )
    if missing := _missing_features(target.cpu_features):
        raise LoadError(
            f"The artifact was built for {target.cpu}, but this CPU lacks {', '.join(missing)}. "
            "Build it with a lower `cpu`."
        )
    if target.device == "cpu":
        return "cpu"
    return gpu.choose(target, int(asked[3]) if asked[3] else None)


def runnable_cpus(target: Target) -> list[str]:
    """Returns the target's CPU levels that this machine can run, from the most demanding."""
    levels = {target.cpu: target.cpu_features, **target.variants}
    usable = [level for level in sorted(levels) if not _missing_features(levels[level])]
    return sorted(usable, key=lambda level: -len(levels[level]))


def choose_cpu(target: Target, asked: str | None) -> str:
    """Returns the CPU level to run: `asked`, or else the most demanding that this CPU can."""
    levels = {target.cpu: target.cpu_features, **target.variants}
    if asked is None:
        return runnable_cpus(target)[0]
    if asked not in levels:
        raise LoadError(f"The artifact has code for {', '.join(sorted(levels))}, not '{asked}'.")
    if missing := _missing_features(levels[asked]):
        raise LoadError(f"This CPU cannot run {asked}: it lacks {', '.join(missing)}. Omit `cpu`.")
    return asked


def _missing_features(features: Sequence[str]) -> list[str]:
    with open("/proc/cpuinfo") as lines:
        present = next((line.split() for line in lines if line.startswith("flags")), [])
    return [feature for feature in features if feature not in present]


def check_version(
    manifest: Manifest, library: str, running: str, *, allow_newer: bool = False
) -> None:
    """Checks that the running library has the major and minor version that built the artifact.

    Only patch releases keep the ABI. `allow_newer` is for formats that later releases still read.
    """
    built = manifest.versions[library]
    needed, present = (list(map(int, re.findall(r"\d+", each)[:2])) for each in (built, running))
    if present < needed or (present > needed and not allow_newer):
        raise LoadError(
            f"The artifact was built with {library} {built}, but this process has {running}. "
            f"Run it with {library} {built}, or build it again."
        )
