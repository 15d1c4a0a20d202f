"""The rule `trt_engine`, which compiles a model with TensorRT."""

load("//rules:providers.bzl", "TorchArtifactInfo")
load("//rules/private/artifact:build_artifact.bzl", "ARTIFACT_ATTRS", "artifact_attributes", "build_artifact")
load("//rules/private/artifact:debug_target.bzl", "debug_target")
load("//rules/private/artifact:gpu.bzl", "GPU_EXEC_GROUPS", "ON_GPU_ATTRS", "gpu_compatibility")
load("//rules/private/artifact:hardware.bzl", "CUDA_ATTRS", "target_cuda_archs")
load("//rules/private/artifact:precision.bzl", "precision_attrs", "precision_settings")
load("//rules/private/artifact:run_target.bzl", "run_target")

_TYPES = {
    "classic": Label(":tensorrt_classic_type"),
    "rtx": Label(":tensorrt_type"),
}

def _trt_engine_impl(ctx):
    settings = json.decode(ctx.attr.sizes) | {
        name: getattr(ctx.attr, name)
        for name in ["hardware_compatible", "require_full_compilation", "torch_executed_modules", "torch_executed_ops"]
    }
    tensorrt = json.decode(ctx.attr.tensorrt)
    if tensorrt not in _TYPES.keys():
        fail('`tensorrt` must be "rtx" or "classic", got {}'.format(repr(tensorrt)))
    return build_artifact(
        ctx,
        toolchain_type = _TYPES[tensorrt],
        suffixes = None if ctx.attr.require_full_compilation else [".pt", ".state.safetensors"],
        cuda_archs = target_cuda_archs(ctx),
        on_gpu = tensorrt == "classic",
        settings = settings | precision_settings(ctx, has_tf32 = True) | {"tensorrt": tensorrt},
        compile_inputs = ["examples", "weights"],
    )

_ATTRS = ARTIFACT_ATTRS | CUDA_ATTRS | precision_attrs("precision") | {
    "hardware_compatible": attr.bool(),
    "require_full_compilation": attr.bool(),
    "sizes": attr.string(),  # JSON, since an int attribute cannot exceed 2 GiB.
    "tensorrt": attr.string(),
    "torch_executed_modules": attr.string_list(),
    "torch_executed_ops": attr.string_list(),
}
_RULE = dict(implementation = _trt_engine_impl, provides = [TorchArtifactInfo])

# There are two rules, since Bazel fetches every toolchain that a rule names.
_trt_engine = rule(attrs = _ATTRS, toolchains = [_TYPES["rtx"]], **_RULE)
_trt_classic_engine = rule(attrs = _ATTRS | ON_GPU_ATTRS, toolchains = [_TYPES["classic"]], exec_groups = GPU_EXEC_GROUPS, **_RULE)

def trt_engine(
        name,
        model,
        dims = {},
        methods = [],
        tensorrt = "rtx",
        cuda_archs = None,
        precision = None,
        workspace_size = None,
        hardware_compatible = False,
        require_full_compilation = True,
        min_block_size = None,
        torch_executed_ops = [],
        torch_executed_modules = [],
        options = {},
        validate = True,
        **kwargs):
    """Compiles a model with TensorRT, into `<name>.engine` or `<name>.pt`, `<name>.state.safetensors` and `<name>.manifest.json`.

    The output group `debug_files` holds each method's graph, as it was partitioned.

    Args:
        name: The target's name.
        model: A `torch_model`.
        dims: Narrower ranges for the model's dims. They become the optimization profile.
        methods: The model's methods to keep. By default, all of them. An `.engine` holds only one.
        tensorrt: The edition: `rtx`, which builds without a GPU, or `classic`, which builds on one. Data-centre GPUs such as the H100 and the B200 need `classic`.
        cuda_archs: The GPUs' compute capabilities, such as `[86, 89]`. By default, [all that the edition supports](../how-to/gpu.md). It overrides `--@rules_torch_export//rules/settings:cuda_archs`.
        precision: `tf32`, `float16` or `bfloat16` runs float32 matmuls, convolutions and attention in that precision. By default, the model's own dtypes are used.
        workspace_size: The most scratch memory that an engine may use, in bytes.
        hardware_compatible: Makes a `classic` engine run on later GPUs too. `cuda_archs` may then list more than the builder's.
        require_full_compilation: Whether the whole model must go into one `.engine`. If not, the artifact is a `.pt` that holds engines and the operators that stay in torch.
        min_block_size: The fewest operators that a partition needs to become an engine. The default is 5.
        torch_executed_ops: Operators that stay in torch, such as `aten.embedding`.
        torch_executed_modules: Submodules that stay in torch, by their paths in the model.
        options: These settings of torch_tensorrt: `assume_dynamic_shape_support`, `decompose_attention`, `max_aux_streams` and `use_fp32_acc`. Classic also takes `l2_limit_for_tiling`, `num_avg_timing_iters`, `optimization_level`, `sparse_weights` and `tiling_optimization_level`.
        validate: Whether the build of a `classic` engine [checks it against eager PyTorch](../how-to/test.md#validation).
        **kwargs: Common attributes, such as `visibility` and `tags`.
    """
    is_classic = tensorrt == "classic"
    (_trt_classic_engine if is_classic else _trt_engine)(
        name = name,
        tensorrt = json.encode(tensorrt),
        cuda_archs = json.encode(cuda_archs),
        precision = precision,
        sizes = json.encode({"min_block_size": min_block_size, "workspace_size": workspace_size}),
        hardware_compatible = hardware_compatible,
        require_full_compilation = require_full_compilation,
        torch_executed_ops = torch_executed_ops,
        torch_executed_modules = torch_executed_modules,
        **(artifact_attributes(model, dims, methods, options, validate) | gpu_compatibility(kwargs, to_build = is_classic))
    )
    debug_target(name, "trt_engine", kwargs)
    run_target(name, kwargs)
