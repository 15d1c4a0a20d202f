"""Cross-builds artifacts, and replays the TVM ones under qemu with our C++ runtime."""

import json
import subprocess
import sys

from support import CHECKOUT, Checkout, programs, scratch, site_packages

from torch_provision import sdk
from torch_provision.host import LOCKS

MODELS = sys.argv[1:] or [
    *(f"//models:{name}" for name in ("linear", "decoder", "softmax")),
    *(f"//models/small:{name}" for name in ("running_total", "upsample")),
]
TRIPLE = "aarch64-conda-linux-gnu"
compiler = sdk.native(LOCKS / "conda/compiler_aarch64.lock")
wheels = site_packages(LOCKS / "wheels/tvm.lock", "aarch64")
libraries = [wheels / "tvm/lib", wheels / "tvm_ffi/lib"]
libraries += [each.parent for each in compiler.glob(f"**/{TRIPLE}/**/libstdc++.so.6")]


def build_runner(output):
    runtime = CHECKOUT / "runtime/cc/torch_artifacts"
    sources = [*runtime.glob("*.cc"), *runtime.glob("testing/*.cc"), runtime / "backends/tvm.cc"]
    headers = sdk.native(LOCKS / "conda/cc_libraries.lock") / "include"
    (metadata,) = wheels.glob("apache_tvm-*.dist-info")
    flags = [f"-I{each}" for each in (runtime.parent, headers, wheels / "tvm_ffi/include")]
    flags += [f"-L{each}" for each in libraries]
    flags += [f'-DTVM_WHEEL_VERSION="{metadata.stem.partition("-")[2]}"', "-std=c++17"]
    sources.append(CHECKOUT / "tests/drills/sha256_by_command.cc")
    linked = ["-Wl,--no-as-needed", "-ltvm_runtime", "-ltvm_ffi", "-ldl", "-pthread"]
    command = [compiler / f"bin/{TRIPLE}-g++", *flags, *sources, *linked, "-o", output]
    subprocess.run(command, check=True)


with scratch() as folder, Checkout(folder) as checkout:
    targets = [each + suffix for each in MODELS for suffix in ("", "_tvm")] + ["//models:linear_et"]
    platform = "--platforms=//rules/platforms:linux_aarch64"
    checkout.bazel("build", platform, "--output_groups=+cases", *targets)
    build_runner(folder / "runner")
    for model in MODELS:
        stem = checkout.root / "bazel-bin" / model.strip("/").replace(":", "/")
        settings = {"cases": f"{stem}.cases.safetensors", "manifest": f"{stem}_tvm.manifest.json"}
        settings |= {
            "tolerances": dict.fromkeys(["atol", "min_cosine", "rtol"]),
            "update_command": "",
        }
        (folder / "settings.json").write_text(json.dumps(settings))
        qemu = [programs() / "qemu-execve-aarch64", "-L", compiler / TRIPLE / "sysroot"]
        qemu += ["-E", f"LD_LIBRARY_PATH={':'.join(map(str, libraries))}"]
        print(model, flush=True)
        subprocess.run([*qemu, folder / "runner", folder / "settings.json"], check=True)
