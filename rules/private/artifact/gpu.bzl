"""Skips the targets that need a GPU where there is none, and sends GPU actions to a platform with one."""

load("//rules/private:attributes.bzl", "only_for_x86_64")
load("//rules/private/sdk:gpu_host.bzl", "GpuEnvironmentInfo")
load("//rules/private/sdk:transitions.bzl", "SKIPS_VALIDATION")

_GPU = Label("//rules/platforms:gpu")
_HAS_GPU = str(Label("//rules/settings:gpu"))
_RUNS_WITHOUT_GPU = str(Label("//rules/private:runs_without_gpu"))

GPU_GROUP = "gpu"

# For a rule whose compiler needs a GPU.
ON_GPU_ATTRS = {"_gpu_environment": attr.label(default = "@torch_sdk_gpu_host//:environment")}

# The toolchain is optional, since Bazel resolves a group for every target of a rule, even one that does not use it.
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

def _for_running_impl(settings, _attr):
    return {name: not settings[_HAS_GPU] for name in [_RUNS_WITHOUT_GPU, SKIPS_VALIDATION]}

# A test cannot make itself incompatible once it sees that its artifact is for a GPU. So it also
# depends on the artifact through this transition, under which such an artifact is incompatible. Nothing is built in it.
for_running = transition(implementation = _for_running_impl, inputs = [_HAS_GPU], outputs = [_RUNS_WITHOUT_GPU, SKIPS_VALIDATION])

def on_the_gpu(ctx, cuda_archs):
    """Returns the arguments of `run_exporter` that place an action on a GPU.

    Args:
        ctx: The context of a rule with ON_GPU_ATTRS and GPU_EXEC_GROUPS.
        cuda_archs: The architectures that the rule asks for.

    Returns:
        A dict.
    """
    return dict(
        env = ctx.attr._gpu_environment[GpuEnvironmentInfo].variables,
        exec_group = GPU_GROUP,
        # With no `cuda_archs`, the result depends on a GPU that the cache key does not name.
        execution_requirements = {} if cuda_archs else {"no-cache": "1"},
    )

def test_placement(artifact):
    """Returns the providers that give a test of a CUDA artifact a GPU to itself."""
    if artifact.device != "cuda":
        return []
    return [
        testing.ExecutionInfo({"resources:gpu:1": ""}, exec_group = GPU_GROUP),
        # Container runtimes put the driver on that path.
        RunEnvironmentInfo(inherited_environment = ["CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH"]),
    ]

def _empty_toolchain_impl(_ctx):
    return platform_common.ToolchainInfo()

empty_toolchain = rule(implementation = _empty_toolchain_impl)
