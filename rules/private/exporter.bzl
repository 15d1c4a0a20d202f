"""The programs that build actions run, and the one way to start them."""

load("@bazel_skylib//rules:common_settings.bzl", "BuildSettingInfo")
load("@rules_python//python:py_info.bzl", "PyInfo")
load("//rules/private/sdk:transitions.bzl", "with_sdk_python")
load(":attributes.bzl", "display_label")
load(":python.bzl", "PYTHON_ATTRS", "in_sdk", "python_program")
load(":script.bzl", "runfiles_path")

_OFFLINE = {"block-network": "1"}
_WORKER = {"requires-worker-protocol": "json", "supports-workers": "1", "worker-key-mnemonic": "TorchExporter"}

def exporter_attrs(**programs):
    """Returns the attributes of a rule that calls `run_exporter`. Each keyword adds a program in //rules/private."""
    tools = {name: attr.label(default = Label("//rules/private:" + program), cfg = "exec", executable = True) for name, program in programs.items()}
    return tools | {"_verbose": attr.label(default = Label("//rules/settings:verbose"))}

def compiler_env(ctx, compiler):
    """Returns the `env` for `python_program` that names the SDK's compiler, given that compiler's files."""
    return {
        "CXX": "{}/bin/{}-conda-linux-gnu-g++".format(in_sdk(runfiles_path(ctx, file)), "aarch64" if file.dirname.endswith("_aarch64") else "x86_64")
        for file in compiler
        if file.basename == "root"
    }

def _exporter_program_impl(ctx):
    return python_program(
        ctx,
        libraries = ctx.attr.libraries,
        arguments = ["-m", "torch_exporter"],
        env = compiler_env(ctx, ctx.files.compiler),
        files = [depset(ctx.files.compiler)],
    )

_exporter_program = rule(
    implementation = _exporter_program_impl,
    attrs = PYTHON_ATTRS | {"compiler": attr.label(), "libraries": attr.label_list(providers = [PyInfo], cfg = with_sdk_python)},
    executable = True,
)

def exporter_program(name, commands, libraries = [], compiler = None, **kwargs):
    """Declares a program that runs `python -m torch_exporter` on the SDK's interpreter.

    Editing any of a program's code reruns all of its actions, but each program has workers of its
    own that must import torch. So commands share a program only if they run most of the same code.

    Args:
        name: The target's name.
        commands: Names of targets in //tools/torch_exporter/commands.
        libraries: More `py_library` targets, such as a back end.
        compiler: The SDK's C++ compiler, if a back end needs it.
        **kwargs: Common attributes.
    """
    own = [Label("//tools/torch_exporter/commands:" + command) for command in commands]
    _exporter_program(name = name, libraries = own + libraries, compiler = compiler, **kwargs)

def _light_action(_os, _input_count):
    return {"cpu": 1, "memory": 1024}

def run_exporter(ctx, *, exporter, command, args, resource_set = _light_action, toolchain = None, tools = [], env = {}, execution_requirements = {}, **kwargs):
    """Registers an action that runs an exporter.

    Args:
        ctx: The context of a rule with `exporter_attrs`.
        exporter: The FilesToRunProvider of an exporter_program.
        command: The exporter's subcommand.
        args: A list of strings and Files for it.
        resource_set: The function that gives its CPUs and memory.
        toolchain: The type of the toolchain that `exporter` comes from, if any.
        tools: The FilesToRunProviders of more SDK folders.
        env: More environment variables.
        execution_requirements: More execution requirements.
        **kwargs: Passed to ctx.actions.run: inputs, outputs, mnemonic and progress_message.
    """
    words = ctx.actions.args().add(command).add("--label=" + display_label(ctx.label))
    words.add_all(["--verbose"] if ctx.attr._verbose[BuildSettingInfo].value else [])
    words.add_all(args, expand_directories = False)
    words.set_param_file_format("multiline")
    words.use_param_file("@%s", use_always = True)
    ctx.actions.run(
        executable = exporter,
        arguments = [words],
        env = env | {
            # An empty PATH would mean the host's default one.
            "PATH": "/nonexistent",
            # Bazel would restart a worker whenever its tools change, but starts another for another environment.
            "TORCH_EXPORTER_TOOLS": " ".join(sorted([tool.executable.owner.workspace_name for tool in tools])),
        },
        # A worker forks for each action, which CUDA does not survive.
        execution_requirements = execution_requirements | _OFFLINE | ({} if "--on-gpu" in args else _WORKER),
        resource_set = resource_set,
        toolchain = toolchain,
        tools = tools,
        **kwargs
    )
