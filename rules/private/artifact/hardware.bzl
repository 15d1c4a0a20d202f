"""Chooses the hardware that an artifact is compiled for. The build host has no say."""

load("@bazel_skylib//rules:common_settings.bzl", "BuildSettingInfo")
load("//tools/torch_exporter:cpu_levels.bzl", "CPU_LEVELS", "DEFAULT_CPUS", "DEFAULT_INT8_CPUS")

PLATFORM_ATTRS = {"_aarch64": attr.label(default = "@platforms//cpu:aarch64")}
CPU_ATTRS = PLATFORM_ATTRS | {"cpu": attr.string(), "_cpu": attr.label(default = "//rules/settings:cpu")}
CUDA_ATTRS = {
    "cuda_archs": attr.string(),
    "_cuda_archs": attr.label(default = "//rules/settings:cuda_archs"),
}
DEVICE_ATTRS = CUDA_ATTRS | {"device": attr.string()}

def is_x86_64(ctx):
    """Returns whether a rule with PLATFORM_ATTRS builds for x86-64, and not for aarch64."""
    return not ctx.target_platform_has_constraint(ctx.attr._aarch64[platform_common.ConstraintValueInfo])

def encode_cpu(cpu):
    """Returns a macro's `cpu`, which may be a list, as the value of the rule's attribute."""
    return ",".join([str(each) for each in cpu]) if type(cpu) in ("list", "tuple") else cpu

def target_cpus(ctx, is_int8 = False):
    """Chooses the CPU levels.

    Args:
        ctx: The context of a rule with CPU_ATTRS.
        is_int8: Whether the artifact is quantized, which changes the default.

    Returns:
        The rule's `cpu`, else the flag, else the default for the target platform, from the lowest level.
    """
    architecture = "x86_64" if is_x86_64(ctx) else "aarch64"
    known = [name for name, level in CPU_LEVELS.items() if level["architecture"] == architecture]
    given = ctx.attr.cpu or ctx.attr._cpu[BuildSettingInfo].value
    cpus = [each.strip() for each in given.split(",")] if given else (DEFAULT_INT8_CPUS if is_int8 else DEFAULT_CPUS)[architecture]
    for cpu in cpus:
        if cpu not in known:
            fail("`cpu` must be one of {}, got {}. --platforms chooses the architecture".format(", ".join(known), repr(cpu)))
    return [cpu for cpu in known if cpu in cpus]

def target_cpu(ctx):
    """Chooses the CPU level, for a back end whose artifacts have only one.

    Args:
        ctx: The context of a rule with CPU_ATTRS.

    Returns:
        The lowest of the rule's `cpu`, else of the flag, else of the default for the target platform.
    """
    return target_cpus(ctx)[0]

def cpu_args(cpu, cpus):
    """Returns the exporter's arguments for compiling for `cpu`, which is one of `cpus`."""
    return ["--cpu", cpu, "--other-cpus"] + [each for each in cpus if each != cpu] if cpu else []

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
    """Checks `device`, and chooses the GPUs of a rule with DEVICE_ATTRS.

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
