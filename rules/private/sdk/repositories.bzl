"""Declares the SDK's repositories."""

load(":gpu_host.bzl", "gpu_host")
load(":hub.bzl", "sdk_hub")
load(":missing.bzl", "missing_part")
load(":part.bzl", "sdk_part")

# Each group has a lock in tools/locks/wheels. The others add to the first, and never repeat it.
_WHEEL_GROUPS = ["torch", "pytest", "timm", "transformers", "huggingface", "executorch", "tvm", "tuning", "tensorrt_rtx", "cuda_headers", "report", "onnx"]
_REPLACED_BY_OWN_LOCK = ["timm", "torch", "transformers"]
_BUILD_FILES = {"executorch": "executorch", "tensorrt_rtx": "tensorrt", "torch": "torch", "tvm": "tvm"}
_NO_CLASSIC_LOCK = (
    '`tensorrt = "classic"` needs your own lock of its wheels. In the root MODULE.bazel, call ' +
    '`torch_export.tensorrt_classic(lock = "//:tensorrt.lock")`. See docs/reference/tensorrt.md of rules_torch_export.'
)

def _wheel_lock(group):
    return Label("//tools:locks/wheels/{}.lock".format(group))

# buildifier: disable=unnamed-macro
def sdk_repositories(sdk_lock = None, tensorrt_classic_lock = None):
    """Declares `@torch_sdk` and the repositories behind it.

    Args:
        sdk_lock: The label of the consumer's lock of wheels, if it gives one.
        tensorrt_classic_lock: The label of its lock for classic TensorRT, if it gives one.
    """
    for name in ["python", "compiler", "compiler_aarch64", "cc_libraries", "gtest"]:
        sdk_part(
            name = "torch_sdk_" + name,
            kind = "python" if name == "python" else "native",
            lock = Label("//tools:locks/conda/{}.lock".format(name)),
            build_file = Label(":{}.BUILD.bazel".format(name)),
        )
    for group in _WHEEL_GROUPS:
        sdk_part(
            name = "torch_sdk_wheels_" + group,
            kind = "wheels",
            lock = _wheel_lock(group),
            own_lock = sdk_lock,
            build_file = Label(":{}.BUILD.bazel".format(_BUILD_FILES.get(group, "wheels"))),
        )
    sdk_part(name = "torch_sdk_wheels_gpu_kit", kind = "wheels_312", lock = _wheel_lock("gpu_kit"), build_file = Label(":gpu_kit.BUILD.bazel"))
    for name, build_file in {"triton_backend": "wheels_alone", "triton_client": "wheels_alone", "triton_server": "triton_server"}.items():
        lock = Label("//tools:locks/triton/{}.lock".format(name))
        sdk_part(name = "torch_sdk_wheels_" + name, kind = "wheels", lock = lock, build_file = Label(":{}.BUILD.bazel".format(build_file)))
    classic = "torch_sdk_wheels_tensorrt_classic"
    if tensorrt_classic_lock:
        sdk_part(name = classic, kind = "wheels", lock = tensorrt_classic_lock, build_file = Label(":tensorrt.BUILD.bazel"))
    else:
        missing_part(name = classic, message = _NO_CLASSIC_LOCK)
    gpu_host(name = "torch_sdk_gpu_host")
    sdk_hub(
        name = "torch_sdk",
        locks = {_wheel_lock(group): group for group in _WHEEL_GROUPS if not sdk_lock or group not in _REPLACED_BY_OWN_LOCK},
        own_lock = sdk_lock,
    )
