"""The `.debug` target of an artifact, which finds the operator that gives a wrong result."""

load("//rules:providers.bzl", "TorchArtifactInfo")
load("//rules/private:attributes.bzl", "display_label", "inherited")
load("//rules/private:exporter.bzl", "compiler_env")
load("//rules/private:python.bzl", "PYTHON_ATTRS", "python_program")
load("//rules/private:script.bzl", "failing_script")
load("//rules/private/sdk:transitions.bzl", "sdk_library")
load(":validation.bzl", "without_validation")

DebugInfo = provider(
    doc = "How an artifact is compiled, so that `.debug` can do the same to parts of it.",
    fields = {
        "arguments": "list of str and File: the exporter's arguments. None if the artifact holds no compiled code.",
        "attributes": "dict: the macro's attributes that decide what the artifact computes.",
        "backend": "ToolchainInfo: its back end.",
    },
)

def _debug_impl(ctx):
    (target,) = ctx.attr.artifact
    compiling, artifact = target[DebugInfo], target[TorchArtifactInfo]
    if compiling.arguments == None:
        return failing_script(ctx, "Nothing is compiled: the archive holds the model's own code. Look at what `mock` and `extern` leave out.")
    model, label = artifact.model, target.label
    arguments = ["-m", "torch_exporter", "debug", "--label", display_label(label), "--root", "..", "--model", model.spec]
    arguments += ["--rule", ctx.attr.macro, "--attributes", json.encode(compiling.attributes | json.decode(ctx.attr.attributes))]
    arguments += ["--output", label.name.replace("/", "_") + "_repro"] + compiling.arguments
    if model.references_path:
        arguments += ["--references", model.references or model.references_path]
    compiler = compiling.backend.compiler

    # The program compiles the model itself, so it also works for an artifact that fails to build.
    return python_program(
        ctx,
        libraries = [compiling.backend.library] + ctx.attr._debugger + artifact.py_runtime,
        arguments = arguments,
        env = compiler_env(ctx, compiler),
        files = [depset([word for word in arguments if type(word) == "File"] + compiler), model.sources] +
                [folder.files for folder in model.sdk_folders],
    )

_debug = rule(
    implementation = _debug_impl,
    attrs = PYTHON_ATTRS | {
        "artifact": attr.label(providers = [DebugInfo], cfg = without_validation),
        "attributes": attr.string(),
        "macro": attr.string(),
        "_debugger": sdk_library("//tools/torch_exporter/commands:debug"),
    },
    executable = True,
)

def debug_target(name, macro, common, bzl = "@rules_torch_export//rules:defs.bzl", **attributes):
    """Declares `<name>.debug`.

    Args:
        name: The artifact's name.
        macro: The name of the artifact's macro.
        common: The macro's `**kwargs`, such as `visibility` and `tags`.
        bzl: The file from which the repro's BUILD file loads the macro.
        **attributes: More attributes for the repro's BUILD file. It has the back end's settings and the hardware already; pass None to leave one out.
    """
    _debug(name = name + ".debug", artifact = name, attributes = json.encode(attributes), macro = bzl + "%" + macro, **inherited(common, manual = True))
