"""The rule `executorch_program`, which compiles a model for ExecuTorch."""

load("//rules:providers.bzl", "TorchArtifactInfo")
load("//rules/private/artifact:build_artifact.bzl", "ARTIFACT_ATTRS", "artifact_attributes", "build_artifact")
load("//rules/private/artifact:debug_target.bzl", "debug_target")
load("//rules/private/artifact:precision.bzl", "precision_attrs", "precision_settings")
load("//rules/private/artifact:run_target.bzl", "run_target")

_TOOLCHAIN_TYPE = Label(":executorch_type")

def _executorch_program_impl(ctx):
    precision = precision_settings(ctx)
    if ctx.attr.quantize and not ctx.attr.xnnpack:
        fail("`quantize` needs `xnnpack`: the portable kernels would still compute in float")
    return build_artifact(
        ctx,
        toolchain_type = _TOOLCHAIN_TYPE,
        suffixes = [".pte", ".ptd"] if ctx.attr.separate_weights else None,
        settings = precision | {name: getattr(ctx.attr, name) for name in ["separate_weights", "xnnpack"]},
        compile_inputs = ["examples", "weights"] + (["calibration"] if ctx.attr.quantize == "int8" else []),
    )

_executorch_program = rule(
    implementation = _executorch_program_impl,
    attrs = ARTIFACT_ATTRS | precision_attrs("quantize") | {
        "separate_weights": attr.bool(),
        "xnnpack": attr.bool(),
    },
    provides = [TorchArtifactInfo],
    toolchains = [_TOOLCHAIN_TYPE],
)

def executorch_program(name, model, dims = {}, methods = [], xnnpack = True, quantize = None, separate_weights = False, options = {}, validate = True, keep_float = [], **kwargs):
    """Lowers a model to ExecuTorch, into `<name>.pte` and `<name>.manifest.json`.

    The output group `debug_files` holds a readable dump of the program.

    Args:
        name: The target's name.
        model: A `torch_model`.
        dims: Narrower ranges for the model's dims. Memory is planned for their maxima.
        methods: The model's methods to keep. By default, all of them.
        xnnpack: Whether to delegate to XNNPACK the operators that it supports. The rest run on portable kernels.
        quantize: `"int8"` quantizes weights and activations. Quantization is static if the model has `calibration`, and dynamic if not. `"int4"` stores the weights of linear layers [in 4 bits](../how-to/precision.md#int4).
        separate_weights: Whether the weights go into a file of their own, `<name>.ptd`.
        options: These fields of `ExecutorchBackendConfig`: `constant_tensor_alignment`, `delegate_alignment`, `segment_alignment`, `extract_delegate_segments`, `remove_view_copy` and `run_reinplace_pass`.
        validate: Whether the build [checks the artifact against eager PyTorch](../how-to/test.md#validation).
        keep_float: The submodules that `quantize` leaves in float, by their names in `named_modules()` or by patterns such as `*.head`. `bazel run :<name>.debug` ranks the candidates.
        **kwargs: Common attributes, such as `visibility` and `tags`.
    """
    shared = artifact_attributes(model, dims, methods, options, validate) | kwargs
    _executorch_program(name = name, xnnpack = xnnpack, quantize = quantize, keep_float = keep_float, separate_weights = separate_weights, **shared)
    debug_target(name, "executorch_program", kwargs)
    run_target(name, kwargs)
