"""Decides what is skipped without a GPU, and places what needs one."""

load(":attributes.bzl", "only_for_x86_64")
load(":validation.bzl", "SKIPS_VALIDATION")

_GPU = Label("//rules/platforms:gpu")
_HAS_GPU = str(Label("//rules/settings:gpu"))
_RUNS_WITHOUT_GPU = str(Label("//rules/private:runs_without_gpu"))

GPU_GROUP = "gpu"

# Optional, since Bazel resolves a group for every target of a rule, even one that does not use it.
GPU_EXEC_GROUPS = {
    GPU_GROUP: exec_group(toolchains = [config_common.toolchain_type(Label("//rules/platforms:gpu_host_type"), mandatory = False)]),
}

def gpu_compatibility(kwargs, *, to_build):
    """Adds to an artifact's `target_compatible_with`.

    Args:
        kwargs: The macro's common attributes.
        to_build: Whether building needs a GPU too, and not only running.

    Returns:
        The new attributes.
    """
    if to_build:
        needs = select({Label("//rules/settings:has_gpu"): [], "//conditions:default": [_GPU]})
    else:
        needs = select({Label("//rules/private:is_run_without_gpu"): [_GPU], "//conditions:default": []})
    return only_for_x86_64(kwargs | {"target_compatible_with": (kwargs.get("target_compatible_with") or []) + needs})

def _as_if_run_impl(settings, _attr):
    return {name: not settings[_HAS_GPU] for name in [_RUNS_WITHOUT_GPU, SKIPS_VALIDATION]}

# A test cannot make itself incompatible once it sees that its artifact is for a GPU. So it also
# depends on the artifact through this, where such an artifact is incompatible. Nothing is built there.
as_if_run = transition(implementation = _as_if_run_impl, inputs = [_HAS_GPU], outputs = [_RUNS_WITHOUT_GPU, SKIPS_VALIDATION])

def test_placement(artifact):
    """A test's providers, given its TorchArtifactInfo. A GPU test has the device to itself."""
    if artifact.device != "cuda":
        return []
    return [
        testing.ExecutionInfo({"resources:gpu:1": ""}, exec_group = GPU_GROUP),
        # Otherwise torch's float32 convolutions keep 10 bits, and miss the tolerances.
        RunEnvironmentInfo(environment = {"NVIDIA_TF32_OVERRIDE": "0"}),
    ]

def _empty_toolchain_impl(_ctx):
    return platform_common.ToolchainInfo()

empty_toolchain = rule(implementation = _empty_toolchain_impl)
