"""Chooses the hardware that an artifact is compiled for. The build host has no say."""

load("@bazel_skylib//rules:common_settings.bzl", "BuildSettingInfo")

# Keep tools/torch_exporter/targets.py in step.
_X86_CPUS = ["x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4", "x86-64-v4-vnni"]
_ARM_CPUS = ["armv8-a"]
CPUS = _X86_CPUS + _ARM_CPUS
DEFAULT_CPU = "x86-64-v3"

TARGET_ATTRS = {
    "cpu": attr.string(),
    "_aarch64": attr.label(default = "@platforms//cpu:aarch64"),
    "_cpu": attr.label(default = "//rules/settings:cpu"),
}

CUDA_ATTRS = {
    "cuda_archs": attr.string(),
    "_cuda_archs": attr.label(default = "//rules/settings:cuda_archs"),
}
DEVICE_ATTRS = CUDA_ATTRS | {"device": attr.string()}

def target_cpu(ctx):
    """Chooses the CPU level.

    Args:
        ctx: The context of a rule with TARGET_ATTRS.

    Returns:
        The rule's `cpu`, else the flag, else the default for the target platform.
    """
    is_arm = ctx.target_platform_has_constraint(ctx.attr._aarch64[platform_common.ConstraintValueInfo])
    cpus, default = (_ARM_CPUS, _ARM_CPUS[0]) if is_arm else (_X86_CPUS, DEFAULT_CPU)
    cpu = ctx.attr.cpu or ctx.attr._cpu[BuildSettingInfo].value or default
    if cpu not in cpus:
        fail("`cpu` must be one of {}, got {}. --platforms chooses the architecture".format(", ".join(cpus), repr(cpu)))
    return cpu

def target_cuda_archs(ctx):
    """Chooses the GPUs.

    Args:
        ctx: The context of a rule with CUDA_ATTRS.

    Returns:
        The rule's `cuda_archs`, else the flag's, as sorted numbers. Empty leaves it to the back end.
    """
    given = json.decode(ctx.attr.cuda_archs)
    given = ctx.attr._cuda_archs[BuildSettingInfo].value if given == None else given
    archs = [str(arch) for arch in given] if type(given) == "list" else [""]
    if not all([arch.isdigit() and 75 <= int(arch) and int(arch) < 1000 for arch in archs]):
        fail("`cuda_archs` must list compute capabilities from 75 up, such as [86] for 8.6; got {}".format(repr(given)))
    return sorted({int(arch): None for arch in archs})

def device_archs(ctx):
    """The GPUs of a rule with DEVICE_ATTRS.

    Args:
        ctx: The rule's context.

    Returns:
        As `target_cuda_archs`, or None for the CPU.
    """
    device = json.decode(ctx.attr.device)
    if device not in ("cpu", "cuda"):
        fail('`device` must be "cpu" or "cuda", got {}'.format(repr(device)))
    if device == "cpu" and json.decode(ctx.attr.cuda_archs) != None:
        fail('`cuda_archs` needs `device = "cuda"`')
    return target_cuda_archs(ctx) if device == "cuda" else None
