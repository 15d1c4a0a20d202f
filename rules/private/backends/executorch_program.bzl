"""executorch_program"""

load("//rules:providers.bzl", "TorchArtifactInfo")
load("//rules/private/artifact:build_artifact.bzl", "ARTIFACT_ATTRS", "build_artifact")
load("//rules/private/artifact:debug_target.bzl", "debug_target")
load("//rules/private/artifact:precision.bzl", "number_attrs", "number_settings")

_TOOLCHAIN_TYPE = Label(":executorch_type")

def _executorch_program_impl(ctx):
    numbers = number_settings(ctx)
    if ctx.attr.quantize and not ctx.attr.xnnpack:
        fail("`quantize` needs `xnnpack`: the portable kernels would still compute in float")
    return build_artifact(
        ctx,
        toolchain_type = _TOOLCHAIN_TYPE,
        suffixes = [".pte", ".ptd"] if ctx.attr.separate_weights else None,
        settings = numbers | {name: getattr(ctx.attr, name) for name in ["separate_weights", "xnnpack"]},
        compile_needs = ["examples", "weights"] + (["calibration"] if ctx.attr.quantize else []),
    )

_executorch_program = rule(
    implementation = _executorch_program_impl,
    attrs = ARTIFACT_ATTRS | number_attrs("quantize") | {
        "separate_weights": attr.bool(),
        "xnnpack": attr.bool(),
    },
    provides = [TorchArtifactInfo],
    toolchains = [_TOOLCHAIN_TYPE],
)

def executorch_program(name, model, dims = {}, methods = [], xnnpack = True, quantize = None, separate_weights = False, options = {}, validate = True, **kwargs):
    """Lowers a model to ExecuTorch, into `<name>.pte` and `<name>.manifest.json`.

    The output group `debug_files` holds a readable dump of the program.

    Args:
        name: The target's name.
        model: A `torch_model`.
        dims: Narrower ranges for the model's dims. Memory is planned for their maxima.
        methods: Those of the model's methods to keep. By default, all.
        xnnpack: Whether XNNPACK takes the operators that it can. The rest run on portable kernels.
        quantize: `"int8"` quantizes weights and activations. The activations' ranges come from the model's `calibration`, or without one are found in each call.
        separate_weights: Puts the weights in `<name>.ptd`.
        options: These fields of `ExecutorchBackendConfig`: `constant_tensor_alignment`, `delegate_alignment`, `segment_alignment`, `extract_delegate_segments`, `remove_view_copy` and `run_reinplace_pass`.
        validate: Whether the build [checks the artifact against eager PyTorch](testing.md#validation).
        **kwargs: Common attributes, such as `visibility` and `tags`.
    """
    _executorch_program(
        name = name,
        model = model,
        dims = json.encode(dims),
        methods = methods,
        xnnpack = xnnpack,
        quantize = quantize,
        separate_weights = separate_weights,
        options = json.encode(options),
        validate = validate,
        **kwargs
    )
    debug_target(name, "executorch_program", kwargs)
