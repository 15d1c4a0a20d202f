"""torch_aot_library"""

load("//rules:providers.bzl", "TorchArtifactInfo")
load(":artifact.bzl", "ARTIFACT_ATTRS", "build_artifact")
load(":target.bzl", "TARGET_ATTRS", "target_cpu")

_TOOLCHAIN_TYPE = Label("//rules/toolchains:aoti_type")

def _torch_aot_library_impl(ctx):
    return build_artifact(
        ctx,
        toolchain_type = _TOOLCHAIN_TYPE,
        suffixes = [".pt2"],
        cpu = target_cpu(ctx),
        settings = {"freeze": ctx.attr.freeze},
        compile_needs = ["weights"] if ctx.attr.freeze else [],
    )

_torch_aot_library = rule(
    implementation = _torch_aot_library_impl,
    attrs = ARTIFACT_ATTRS | TARGET_ATTRS | {"freeze": attr.bool()},
    provides = [TorchArtifactInfo],
    toolchains = [_TOOLCHAIN_TYPE],
)

def torch_aot_library(name, model, dims = {}, methods = [], cpu = None, freeze = False, options = {}, **kwargs):
    """Compiles a model with AOTInductor, into `<name>.pt2` and `<name>.manifest.json`.

    The output group `debug_files` holds the generated C++.

    Args:
        name: The target's name.
        model: A `torch_model`.
        dims: Narrower ranges for the model's dims. One size pins a dim.
        methods: Those of the model's methods to keep. By default, all.
        cpu: `x86-64`, `x86-64-v2`, `x86-64-v3` or `x86-64-v4`. It overrides `--@rules_torch_export//rules/settings:cpu`.
        freeze: Lets the compiler fold and pack the weights. That runs faster, but new weights compile again.
        options: Settings from `torch._inductor.config`, such as `{"cpp.min_chunk_size": 4096}`. An unknown key is an error.
        **kwargs: Common attributes, such as `visibility` and `tags`.
    """
    _torch_aot_library(
        name = name,
        model = model,
        dims = json.encode(dims),
        methods = methods,
        cpu = cpu,
        freeze = freeze,
        options = json.encode(options),
        **kwargs
    )
