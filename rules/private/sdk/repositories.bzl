"""Declares the SDK's repositories."""

load(":gpu_host.bzl", "gpu_host")
load(":hub.bzl", "sdk_hub")
load(":missing.bzl", "missing_part")
load(":part.bzl", "sdk_part")
load(":python_versions.bzl", "PYTHON_VERSIONS", "repository_for")

# Each group has a lock in tools/locks/wheels. The others add to the first two, and repeat nothing
# of them, except that `cuda` has a whole torch.
_WHEEL_GROUPS = ["numpy", "torch", "cuda", "pytest", "timm", "transformers", "huggingface", "executorch", "tvm", "tuning", "tensorrt_rtx", "cuda_tools", "report", "onnx"]
_REPLACED_BY_OWN_LOCK = ["cuda", "timm", "torch", "transformers"]
_BUILD_FILES = {"tensorrt_rtx": "tensorrt"} | {group: group for group in ["cuda", "executorch", "numpy", "torch", "tvm"]}
_NO_CLASSIC_LOCK = (
    '`tensorrt = "classic"` needs your own lock of its wheels. In the root MODULE.bazel, call ' +
    '`torch_export.tensorrt_classic(lock = "//:tensorrt.lock")`. See docs/reference/tensorrt.md of rules_torch_export.'
)
_NO_NUMPY_1 = (
    "Triton's Python backend needs NumPy 1, which Python 3.13 does not have. In MODULE.bazel, set `python_version` " +
    "of `torch_export.sdk` to 3.12. Your own programs can stay on 3.13."
)

def _wheel_lock(group):
    return Label("//tools:locks/wheels/{}.lock".format(group))

def _wheels_for(version, sdk_version, sdk_lock, tensorrt_classic_lock):
    """Declares the repositories of wheels for one Python version."""
    for group in _WHEEL_GROUPS:
        sdk_part(
            name = repository_for("torch_sdk_wheels_" + group, version, sdk_version),
            kind = "wheels",
            lock = _wheel_lock(group),
            own_lock = sdk_lock,
            python_version = version,
            build_file = Label(":{}.BUILD.bazel".format(_BUILD_FILES.get(group, "wheels"))),
        )
    classic = repository_for("torch_sdk_wheels_tensorrt_classic", version, sdk_version)
    if tensorrt_classic_lock:
        sdk_part(name = classic, kind = "wheels", lock = tensorrt_classic_lock, python_version = version, build_file = Label(":tensorrt.BUILD.bazel"))
    else:
        missing_part(name = classic, message = _NO_CLASSIC_LOCK)

# buildifier: disable=unnamed-macro
def sdk_repositories(sdk_lock = None, tensorrt_classic_lock = None, python_version = None, pip_hub = None):
    """Declares `@torch_sdk` and the repositories behind it.

    Args:
        sdk_lock: The label of the consumer's lock of wheels, if it gives one.
        tensorrt_classic_lock: The label of its lock for classic TensorRT, if it gives one.
        python_version: The SDK's Python version, if it chooses one.
        pip_hub: The repository of its own packages, such as "@pypi", if it names one.
    """
    version = python_version or PYTHON_VERSIONS[0]
    if version not in PYTHON_VERSIONS:
        fail("`python_version` must be one of {}, got {}".format(PYTHON_VERSIONS, repr(version)))
    for name in ["python", "compiler", "compiler_aarch64", "cc_libraries", "gtest"]:
        sdk_part(
            name = "torch_sdk_" + name,
            kind = "python" if name == "python" else "native",
            lock = Label("//tools:locks/conda/{}.lock".format("python_" + version if name == "python" else name)),
            python_version = version if name == "python" else None,
            build_file = Label(":{}.BUILD.bazel".format(name)),
        )
    for each in PYTHON_VERSIONS:
        _wheels_for(each, version, sdk_lock, tensorrt_classic_lock)
    for name, build_file in {"triton_backend": "wheels_alone", "triton_client": "wheels_alone", "triton_server": "triton_server"}.items():
        if name == "triton_backend" and version == "3.13":
            missing_part(name = "torch_sdk_wheels_" + name, message = _NO_NUMPY_1)
            continue
        lock = Label("//tools:locks/triton/{}.lock".format(name))
        sdk_part(name = "torch_sdk_wheels_" + name, kind = "wheels", lock = lock, python_version = version, build_file = Label(":{}.BUILD.bazel".format(build_file)))
    gpu_host(name = "torch_sdk_gpu_host")
    sdk_hub(
        name = "torch_sdk",
        groups = _WHEEL_GROUPS + ["tensorrt_classic"],
        locks = {_wheel_lock(group): group for group in _WHEEL_GROUPS if not sdk_lock or group not in _REPLACED_BY_OWN_LOCK},
        own_lock = sdk_lock,
        pip_hub = pip_hub,
        python_version = version,
    )
