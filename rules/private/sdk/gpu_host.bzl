"""A repository that tells actions on a GPU how the machine that runs Bazel exposes that GPU."""

_BUILD = """\
load("@rules_torch_export//rules/private/sdk:gpu_host.bzl", "gpu_environment")

gpu_environment(name = "environment", variables = {}, visibility = ["//visibility:public"])
"""

GpuEnvironmentInfo = provider(doc = "What an action needs to find the GPU.", fields = {"variables": "dict: environment variables."})

def _gpu_environment_impl(ctx):
    return GpuEnvironmentInfo(variables = ctx.attr.variables)

gpu_environment = rule(implementation = _gpu_environment_impl, attrs = {"variables": attr.string_dict()})

def _gpu_host_impl(rctx):
    variables = {}
    if rctx.getenv("CUDA_VISIBLE_DEVICES") != None:
        variables["CUDA_VISIBLE_DEVICES"] = rctx.getenv("CUDA_VISIBLE_DEVICES")

    # Container runtimes put the driver on this path. Its other folders could hide the SDK's libraries.
    folders = [each for each in rctx.getenv("LD_LIBRARY_PATH", "").split(":") if each.startswith("/") and rctx.path(each + "/libcuda.so.1").exists]
    if folders:
        variables["LD_LIBRARY_PATH"] = ":".join(folders)
    rctx.file("BUILD.bazel", _BUILD.format(repr(variables)))

# --action_env would change the cache keys of all other actions too.
gpu_host = repository_rule(implementation = _gpu_host_impl, local = True)
