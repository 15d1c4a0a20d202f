"""The rule `py_artifact_library`, which gives Python code a typed class for an artifact."""

load("@rules_python//python:py_info.bzl", "PyInfo")
load("@rules_python//python:py_library.bzl", "py_library")
load("//rules:providers.bzl", "TorchArtifactInfo")
load("//rules/private:attributes.bzl", "X86_RUNTIME", "inherited", "is_identifier")
load("//rules/private/sdk:transitions.bzl", "for_python_service")
load(":interface.bzl", "INTERFACE_ATTRS", "write_interface")

def _artifact_module_impl(ctx):
    if not is_identifier(ctx.attr.module):
        fail("`name` must be usable as the name of a Python module, got {}".format(repr(ctx.attr.module)))
    artifact = ctx.attr.artifact[TorchArtifactInfo]
    module = ctx.actions.declare_file(ctx.attr.module + ".py")

    # Both are short paths, so going up to the runfiles' root first works across repositories.
    depth = module.short_path.removeprefix("../").count("/") + (0 if ctx.label.workspace_name else 1)
    manifest = "../" * depth + ctx.workspace_name + "/" + artifact.manifest.short_path
    write_interface(ctx, artifact, module, manifest)
    libraries = ctx.attr.runtime_of[0][TorchArtifactInfo].py_runtime
    runfiles = ctx.runfiles(transitive_files = artifact.files).merge_all([each[DefaultInfo].default_runfiles for each in libraries])
    runtime = PyInfo(
        transitive_sources = depset(transitive = [each[PyInfo].transitive_sources for each in libraries]),
        imports = depset(transitive = [each[PyInfo].imports for each in libraries]),
    )
    return [DefaultInfo(files = depset([module]), runfiles = runfiles), runtime]

# This rule's file is the module. As a dependency, it provides the back end's runtime.
_artifact_module = rule(
    implementation = _artifact_module_impl,
    attrs = INTERFACE_ATTRS | X86_RUNTIME | {
        "artifact": attr.label(mandatory = True, providers = [TorchArtifactInfo]),
        "module": attr.string(mandatory = True),
        "runtime_of": attr.label(cfg = for_python_service, providers = [TorchArtifactInfo]),
    },
    provides = [PyInfo],
)

def py_artifact_library(name, artifact, **kwargs):
    """Declares a `py_library` with the module `<name>`, whose `load()` gives the artifact with typed methods.

    `load` takes the keywords of `torch_artifacts.load`. The library brings the artifact and its back
    end's runtime, for your toolchain's [Python version](../how-to/install.md#python-versions). That
    includes torch, except for TVM on a CPU and ExecuTorch.

    Args:
        name: The name of the target and of the module.
        artifact: Any artifact target.
        **kwargs: Passed to `py_library`: `imports`, `visibility` and so on.
    """
    module = name + ".module"
    _artifact_module(
        name = module,
        artifact = artifact,
        module = name,
        runtime_of = artifact,
        **(inherited(kwargs, manual = True) | {"visibility": ["//visibility:private"]})
    )
    py_library(name = name, srcs = [module], deps = [module], **kwargs)
