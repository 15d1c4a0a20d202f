"""The hardware that can be targeted."""

import dataclasses
import runpy
from collections.abc import Sequence
from pathlib import Path

from torch_artifacts import preflight
from torch_artifacts.manifest import ANY, Target
from torch_exporter.errors import ExportError


@dataclasses.dataclass(frozen=True)
class CpuLevel:
    """A row of cpu_levels.bzl."""

    architecture: str
    march: str  # The name by which compilers know the CPU.
    lanes: int  # How many float32 values fit in a vector register.
    registers: int  # How many vector registers there are.
    features: Sequence[str]  # What loading checks for, in the names of /proc/cpuinfo.
    llvm_attributes: Sequence[str] = ()  # The extensions that `march` does not imply.


_TABLE = runpy.run_path(str(Path(__file__).with_name("cpu_levels.bzl")))["CPU_LEVELS"]


def cpu_level(name: str) -> CpuLevel:
    if name not in _TABLE:
        raise ExportError(f"`cpu` is '{name}', but must be one of {', '.join(_TABLE)}.")
    return CpuLevel(**_TABLE[name])


def cpu_target(name: str | None) -> Target:
    """Returns the manifest's `target`. None is for an artifact that holds no machine code."""
    if name is None:
        return Target("cpu", ANY, ANY, [])
    level = cpu_level(name)
    return Target("cpu", level.architecture, name, list(level.features))


def runnable_levels(levels: Sequence[str]) -> list[str]:
    """Returns those that this machine can run, from the most demanding. No build may ask this."""
    features = {each: cpu_target(each).cpu_features for each in levels}
    return preflight.runnable_cpus(dataclasses.replace(cpu_target(levels[0]), variants=features))


@dataclasses.dataclass(frozen=True)
class Gpus:
    """The GPUs that an artifact runs on."""

    archs: Sequence[int]  # Compute capabilities, such as 86 for 8.6.
    later: bool = False  # Whether it also runs on any GPU newer than the oldest of them.

    def as_target(self, host: Target) -> Target:
        archs = list(self.archs)
        return dataclasses.replace(host, device="cuda", cuda_archs=archs, later_gpus=self.later)
