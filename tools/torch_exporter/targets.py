"""The hardware that can be targeted. Nothing here comes from the build host."""

import dataclasses
from collections.abc import Sequence

from torch_artifacts.manifest import ANY, Target
from torch_exporter.errors import ExportError

# The x86-64 psABI's levels, in the names of /proc/cpuinfo. Keep rules/private/target.bzl in step.
_V2 = ["cx16", "lahf_lm", "pni", "popcnt", "sse4_1", "sse4_2", "ssse3"]
_V3 = [*_V2, "abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"]
_V4 = [*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"]
_FEATURES = {"x86-64": [], "x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}
_FEATURES["x86-64-v4-vnni"] = [*_V4, "avx512_vnni"]  # No level of the ABI has products of bytes.
_FEATURES["armv8-a"] = []


def architecture(cpu: str) -> str:
    return "aarch64" if cpu.startswith("arm") else "x86_64"


def level(cpu: str) -> str:
    """What compilers call the CPU, less the extension that only int8 uses."""
    return cpu.removesuffix("-vnni")


def cpu_target(cpu: str | None) -> Target:
    if cpu is None:
        return Target("cpu", ANY, ANY, [])
    if cpu not in _FEATURES:
        raise ExportError(f"`cpu` is '{cpu}', but must be one of {', '.join(_FEATURES)}.")
    return Target("cpu", architecture(cpu), cpu, _FEATURES[cpu])


@dataclasses.dataclass(frozen=True)
class Gpus:
    """The GPUs that an artifact runs on."""

    archs: Sequence[int]  # Compute capabilities, such as 86 for 8.6.
    later: bool = False  # Whether any above the lowest of them will do.

    def beside(self, host: Target) -> Target:
        archs = list(self.archs)
        return dataclasses.replace(host, device="cuda", cuda_archs=archs, later_gpus=self.later)
