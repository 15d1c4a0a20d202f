"""Declares the SDK's repositories."""

load(":hub.bzl", "sdk_hub")
load(":part.bzl", "sdk_part")

# Each group has a lock in tools/locks/wheels. The others add to the first, and never repeat it.
_WHEEL_GROUPS = ["torch", "pytest", "timm", "transformers", "executorch", "tvm", "tuning"]
_WITH_CC_LIBRARIES = ["executorch", "torch", "tvm"]

def _wheel_lock(group):
    return Label("//tools:locks/wheels/{}.lock".format(group))

# buildifier: disable=unnamed-macro
def sdk_repositories():
    """Declares `@torch_sdk` and the repositories behind it."""
    for name in ["python", "compiler", "cc_libraries", "gtest"]:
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
            build_file = Label(":{}.BUILD.bazel".format(group if group in _WITH_CC_LIBRARIES else "wheels")),
        )
    sdk_hub(
        name = "torch_sdk",
        locks = {_wheel_lock(group): "@torch_sdk_wheels_{}//:wheels".format(group) for group in _WHEEL_GROUPS},
    )
