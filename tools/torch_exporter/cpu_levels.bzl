"""The CPUs that artifacts can be compiled for.

The rules load this file and hardware.py runs it, so it must be both Starlark and Python.
hardware.CpuLevel says what each field means.
"""

_V2 = ["cx16", "lahf_lm", "pni", "popcnt", "sse4_1", "sse4_2", "ssse3"]
_V3 = _V2 + ["abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave"]
_V4 = _V3 + ["avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"]

CPU_LEVELS = {
    "x86-64": dict(architecture = "x86_64", march = "x86-64", lanes = 4, registers = 16, features = []),
    "x86-64-v2": dict(architecture = "x86_64", march = "x86-64-v2", lanes = 4, registers = 16, features = _V2),
    "x86-64-v3": dict(architecture = "x86_64", march = "x86-64-v3", lanes = 8, registers = 16, features = _V3),
    "x86-64-v4": dict(architecture = "x86_64", march = "x86-64-v4", lanes = 16, registers = 32, features = _V4),
    "x86-64-v4-vnni": dict(architecture = "x86_64", march = "x86-64-v4", lanes = 16, registers = 32, features = _V4 + ["avx512_vnni"], llvm_attributes = ["+avx512vnni"]),
    "armv8-a": dict(architecture = "aarch64", march = "generic", lanes = 4, registers = 32, features = [], llvm_attributes = ["+neon"]),
}

DEFAULT_CPUS = {"aarch64": ["armv8-a"], "x86_64": ["x86-64-v3", "x86-64-v4"]}

# int8 gains little from AVX-512 without VNNI.
DEFAULT_INT8_CPUS = DEFAULT_CPUS | {"x86_64": ["x86-64-v3", "x86-64-v4-vnni"]}
