"""The rule that fetches checkpoints, and the set-up for a WORKSPACE file."""

load("//rules/private/model:huggingface_files.bzl", _huggingface_files = "huggingface_files")
load("//rules/private/sdk:repositories.bzl", "sdk_repositories")

huggingface_files = _huggingface_files

# buildifier: disable=unnamed-macro
def torch_export_repositories(sdk_lock = None, tensorrt_classic_lock = None, python_version = None, pip_hub = None):
    """Declares `@torch_sdk`, and registers the back ends.

    The workspace must also have bazel_skylib, platforms, rules_cc and rules_python, and must name this
    repository `rules_torch_export`.

    Args:
        sdk_lock: The same as `lock` in the module extension's `sdk` tag.
        tensorrt_classic_lock: The same as `lock` in its `tensorrt_classic` tag.
        python_version: The same as in its `sdk` tag.
        pip_hub: The same as in its `sdk` tag.
    """
    sdk_repositories(sdk_lock = sdk_lock, tensorrt_classic_lock = tensorrt_classic_lock, python_version = python_version, pip_hub = pip_hub)
    native.register_toolchains("@rules_torch_export//rules/platforms:gpu_host", "@rules_torch_export//rules/private/backends:all")
