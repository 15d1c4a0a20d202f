"""The programs that build actions run, and the one way to start them."""

load("@bazel_skylib//rules:common_settings.bzl", "BuildSettingInfo")
load("@rules_python//python:py_info.bzl", "PyInfo")
load(":attributes.bzl", "display_label")
load(":python.bzl", "PYTHON_ATTRS", "python_program")
load(":script.bzl", "in_runfiles")

EXPORTER_ATTRS = {"_verbose": attr.label(default = "//rules/settings:verbose")}

def compiler_env(ctx, compiler):
    """For `python_program`, given the files of the SDK's compiler."""
    return {"CXX": in_runfiles(ctx, file) + "/bin/x86_64-conda-linux-gnu-g++" for file in compiler if file.basename == "root"}

def _exporter_program_impl(ctx):
    return python_program(
        ctx,
        libraries = [ctx.attr.library],
        arguments = ["-m", "torch_exporter"],
        env = compiler_env(ctx, ctx.files.compiler),
        files = [depset(ctx.files.compiler)],
    )

exporter_program = rule(
    implementation = _exporter_program_impl,
    doc = "Runs `python -m torch_exporter` on the SDK's interpreter.",
    attrs = PYTHON_ATTRS | {
        "compiler": attr.label(doc = "The SDK's C++ compiler, if the back end needs it."),
        "library": attr.label(mandatory = True, providers = [PyInfo], doc = "The exporter with a back end's module."),
    },
    executable = True,
)

def _light_action(_os, _input_count):
    return {"cpu": 1, "memory": 1024}

def run_exporter(ctx, *, exporter, command, args, resource_set = _light_action, toolchain = None, **kwargs):
    """Registers an action that runs an exporter.

    Args:
        ctx: The context of a rule with EXPORTER_ATTRS.
        exporter: The FilesToRunProvider of an exporter_program.
        command: The exporter's subcommand.
        args: A list of Args for it.
        resource_set: The function that gives its CPUs and memory.
        toolchain: The type of the toolchain that `exporter` comes from, if any.
        **kwargs: Passed to ctx.actions.run: inputs, outputs, mnemonic and progress_message.
    """
    start = ctx.actions.args().add(command).add("--label", display_label(ctx.label))
    if ctx.attr._verbose[BuildSettingInfo].value:
        start.add("--verbose")
    ctx.actions.run(
        executable = exporter,
        arguments = [start] + args,
        # An empty PATH would mean the host's default one.
        env = {"PATH": "/nonexistent"},
        execution_requirements = {"block-network": "1"},
        resource_set = resource_set,
        toolchain = toolchain,
        **kwargs
    )
