"""Chooses the hardware that an artifact is compiled for. The build host has no say."""

load("@bazel_skylib//rules:common_settings.bzl", "BuildSettingInfo")

# Keep tools/torch_exporter/targets.py in step.
CPUS = ["x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4"]
DEFAULT_CPU = "x86-64-v3"

TARGET_ATTRS = {
    "cpu": attr.string(),
    "_cpu": attr.label(default = "//rules/settings:cpu"),
}

def target_cpu(ctx):
    """Chooses the CPU level.

    Args:
        ctx: The context of a rule with TARGET_ATTRS.

    Returns:
        The rule's `cpu`, else the flag, else the default for x86-64, which toolchains require.
    """
    cpu = ctx.attr.cpu or ctx.attr._cpu[BuildSettingInfo].value or DEFAULT_CPU
    if cpu not in CPUS:
        fail("`cpu` must be one of {}, got {}".format(", ".join(CPUS), repr(cpu)))
    return cpu
