"""The rule `torch_aot_library`, which compiles a model with AOTInductor."""

load("//rules:providers.bzl", "TorchArtifactInfo")
load("//rules/private:attributes.bzl", "only_for_x86_64")
load("//rules/private/artifact:build_artifact.bzl", "ARTIFACT_ATTRS", "artifact_attributes", "build_artifact")
load("//rules/private/artifact:debug_target.bzl", "debug_target")
load("//rules/private/artifact:gpu.bzl", "GPU_EXEC_GROUPS", "ON_GPU_ATTRS", "gpu_compatibility")
load("//rules/private/artifact:hardware.bzl", "CPU_ATTRS", "DEVICE_ATTRS", "device_archs", "encode_cpu", "target_cpus")
load("//rules/private/artifact:precision.bzl", "precision_attrs", "precision_settings")
load("//rules/private/artifact:run_target.bzl", "run_target")

_CPU_TYPE = Label(":aoti_type")
_CUDA_TYPE = Label(":aoti_cuda_type")

def _torch_aot_library_impl(ctx):
    archs = device_archs(ctx)
    is_cuda = archs != None
    return build_artifact(
        ctx,
        toolchain_type = _CUDA_TYPE if is_cuda else _CPU_TYPE,
        cpu = target_cpus(ctx)[0] if is_cuda else target_cpus(ctx),
        cuda_archs = archs,
        on_gpu = is_cuda,
        settings = precision_settings(ctx, has_tf32 = is_cuda) | {"freeze": ctx.attr.freeze},
        compile_inputs = ["weights"] if ctx.attr.freeze or is_cuda else [],
    )

_ATTRS = ARTIFACT_ATTRS | DEVICE_ATTRS | CPU_ATTRS | precision_attrs("precision") | {"freeze": attr.bool()}
_RULE = dict(implementation = _torch_aot_library_impl, provides = [TorchArtifactInfo])
_torch_aot_library = rule(attrs = _ATTRS, toolchains = [_CPU_TYPE], **_RULE)
_torch_aot_cuda_library = rule(attrs = _ATTRS | ON_GPU_ATTRS, toolchains = [_CUDA_TYPE], exec_groups = GPU_EXEC_GROUPS, **_RULE)

def torch_aot_library(name, model, dims = {}, methods = [], cpu = None, freeze = False, options = {}, device = "cpu", cuda_archs = None, precision = None, validate = True, **kwargs):
    """Compiles a model with AOTInductor, into `<name>.pt2` and `<name>.manifest.json`.

    The output group `debug_files` holds the generated C++.

    Args:
        name: The target's name.
        model: A `torch_model`.
        dims: Narrower ranges for the model's dims. A single size makes a dim static.
        methods: The model's methods to keep. By default, all of them.
        cpu: The CPU level, or a list of them from which loading picks the best: `x86-64`, `x86-64-v2`, `x86-64-v3`, `x86-64-v4` or `x86-64-v4-vnni`. The default is `["x86-64-v3", "x86-64-v4"]`. The last two give the same code, and the first two have no explicit vector code. It overrides `--@rules_torch_export//rules/settings:cpu`.
        freeze: Whether the compiler may constant-fold the weights. A new checkpoint then needs a new compilation.
        options: Settings from `torch._inductor.config`, such as `{"cpp.min_chunk_size": 4096}`. An unknown key is an error. So are CPU autotuning and debug symbols, which would make the artifact depend on the build machine.
        device: `cpu` or `cuda`. Building for `cuda` needs a GPU, and also writes `<name>.state.safetensors`.
        cuda_archs: The compute capability of the GPU that builds and runs the artifact, such as `[90]`. By default, that of the building GPU. It overrides `--@rules_torch_export//rules/settings:cuda_archs`.
        precision: `bfloat16` or `float16` runs float32 matmuls, convolutions and attention in that dtype, which is faster only on hardware that supports it. With `cuda`, it may also be `tf32`.
        validate: Whether the build [checks the artifact against eager PyTorch](../how-to/test.md#validation).
        **kwargs: Common attributes, such as `visibility` and `tags`.
    """
    is_cuda = device == "cuda"
    (_torch_aot_cuda_library if is_cuda else _torch_aot_library)(
        name = name,
        cpu = encode_cpu(cpu),
        freeze = freeze,
        precision = precision,
        device = json.encode(device),
        cuda_archs = json.encode(cuda_archs),
        **(artifact_attributes(model, dims, methods, options, validate) | (gpu_compatibility(kwargs, to_build = True) if is_cuda else only_for_x86_64(kwargs)))
    )
    debug_target(name, "torch_aot_library", kwargs, device = device)
    run_target(name, kwargs)
