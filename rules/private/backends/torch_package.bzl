"""The rule `torch_package`, which writes a model as a `torch.package` archive."""

load("@rules_python//python:py_info.bzl", "PyInfo")
load("//rules:providers.bzl", "TorchArtifactInfo")
load("//rules/private/artifact:build_artifact.bzl", "ARTIFACT_ATTRS", "artifact_attributes", "build_artifact")
load("//rules/private/artifact:debug_target.bzl", "debug_target")
load("//rules/private/artifact:run_target.bzl", "run_target")
load("//rules/private/sdk:transitions.bzl", "as_python_runtime")

_TOOLCHAIN_TYPE = Label(":package_type")

def _torch_package_impl(ctx):
    for attribute in ["deps", "extern", "mock"]:
        if getattr(ctx.attr, attribute) and not ctx.attr.preserve_structure:
            fail("`{}` needs `preserve_structure = True`: a flattened model imports only torch".format(attribute))
    return build_artifact(
        ctx,
        toolchain_type = _TOOLCHAIN_TYPE,
        settings = {name: getattr(ctx.attr, name) for name in ["extern", "mock", "preserve_structure"]},
        compile_inputs = ["examples"] + (["model"] if ctx.attr.preserve_structure else []),
        output_groups = {"repro": "_repro.py"},
        py_deps = ctx.attr.deps,
    )

_torch_package = rule(
    implementation = _torch_package_impl,
    attrs = ARTIFACT_ATTRS | {
        "deps": attr.label_list(providers = [PyInfo], cfg = as_python_runtime),
        "extern": attr.string_list(),
        "mock": attr.string_list(),
        "preserve_structure": attr.bool(),
    },
    provides = [TorchArtifactInfo],
    toolchains = [_TOOLCHAIN_TYPE],
)

def torch_package(name, model, dims = {}, methods = [], preserve_structure = False, extern = [], mock = [], deps = [], options = {}, validate = True, **kwargs):
    """Writes a `torch.package` archive, `<name>.pt`, and `<name>.manifest.json`.

    By default the model is flattened, and none of its module, class or attribute names remain. The
    output group `repro` holds `<name>_repro.py`: the flattened model with random weights and inputs.

    Args:
        name: The target's name.
        model: A `torch_model`.
        dims: Narrower ranges for the model's dims. A single size makes a dim static.
        methods: The model's methods to keep. By default, all of them.
        preserve_structure: Whether to keep the model's own classes, and bundle what they import from its `srcs` and `deps`.
        extern: Patterns of modules to leave out, which must be installed where the archive is loaded. A pattern also covers the module's submodules.
        mock: Patterns of modules to replace with stubs, since running the model does not need them.
        deps: The `py_library` targets that provide `extern` modules to the artifact's tests and libraries.
        options: Must be empty: the format has no settings.
        validate: Whether the build [checks the artifact against eager PyTorch](../how-to/test.md#validation).
        **kwargs: Common attributes, such as `visibility` and `tags`.
    """
    shared = artifact_attributes(model, dims, methods, options, validate) | kwargs
    _torch_package(name = name, preserve_structure = preserve_structure, extern = extern, mock = mock, deps = deps, **shared)
    debug_target(name, "torch_package", kwargs)
    run_target(name, kwargs)
