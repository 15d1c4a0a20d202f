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


def target(cpu: str | None, cuda_archs: Sequence[int], later_gpus: bool) -> Target:
    host = cpu_target(cpu)
    if not cuda_archs:
        return host
    return dataclasses.replace(host, device="cuda", cuda_archs=[*cuda_archs], later_gpus=later_gpus)
