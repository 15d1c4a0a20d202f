"""torch_aot_library"""

load("//rules:providers.bzl", "TorchArtifactInfo")
load("//rules/private:attributes.bzl", "only_for_x86_64")
load("//rules/private/artifact:build_artifact.bzl", "ARTIFACT_ATTRS", "build_artifact")
load("//rules/private/artifact:debug_target.bzl", "debug_target")
load("//rules/private/artifact:gpu.bzl", "GPU_EXEC_GROUPS", "ON_GPU_ATTRS", "gpu_compatibility")
load("//rules/private/artifact:hardware.bzl", "CPU_ATTRS", "DEVICE_ATTRS", "device_archs", "target_cpu")
load("//rules/private/artifact:precision.bzl", "number_attrs", "number_settings")

_CPU_TYPE = Label(":aoti_type")
_CUDA_TYPE = Label(":aoti_cuda_type")

def _torch_aot_library_impl(ctx):
    archs = device_archs(ctx)
    is_cuda = archs != None
    return build_artifact(
        ctx,
        toolchain_type = _CUDA_TYPE if is_cuda else _CPU_TYPE,
        cpu = target_cpu(ctx),
        cuda_archs = archs,
        on_gpu = is_cuda,
        settings = number_settings(ctx, has_tf32 = is_cuda) | {"freeze": ctx.attr.freeze},
        compile_needs = ["weights"] if ctx.attr.freeze or is_cuda else [],
    )

_ATTRS = ARTIFACT_ATTRS | DEVICE_ATTRS | CPU_ATTRS | number_attrs("precision") | {"freeze": attr.bool()}
_RULE = dict(implementation = _torch_aot_library_impl, provides = [TorchArtifactInfo])
_torch_aot_library = rule(attrs = _ATTRS, toolchains = [_CPU_TYPE], **_RULE)
_torch_aot_cuda_library = rule(attrs = _ATTRS | ON_GPU_ATTRS, toolchains = [_CUDA_TYPE], exec_groups = GPU_EXEC_GROUPS, **_RULE)

def torch_aot_library(name, model, dims = {}, methods = [], cpu = None, freeze = False, options = {}, device = "cpu", cuda_archs = None, precision = None, validate = True, **kwargs):
    """Compiles a model with AOTInductor, into `<name>.pt2` and `<name>.manifest.json`.

    The output group `debug_files` holds the generated C++.

    Args:
        name: The target's name.
        model: A `torch_model`.
        dims: Narrower ranges for the model's dims. One size pins a dim.
        methods: Those of the model's methods to keep. By default, all.
        cpu: `x86-64`, `x86-64-v2`, `x86-64-v3`, `x86-64-v4`, or `x86-64-v4-vnni`, which gives the same code as that. It overrides `--@rules_torch_export//rules/settings:cpu`, whose default is `x86-64-v3`. Lower levels have no explicit vector code.
        freeze: Lets the compiler fold and pack the weights. New weights then compile again.
        options: Settings from `torch._inductor.config`, such as `{"cpp.min_chunk_size": 4096}`. An unknown key is an error, as are autotuning for the CPU, which would time the build machine, and debug symbols, which would name its folders.
        device: `cpu` or `cuda`. Building for `cuda` needs a GPU, and also writes `<name>.state.safetensors`.
        cuda_archs: That GPU's compute capability, such as `[90]`. By default, whichever builds it. It overrides `--@rules_torch_export//rules/settings:cuda_archs`.
        precision: `bfloat16` or `float16` for the float32 products, convolutions and attention. It gains only where the hardware computes in that type. For `cuda`, also `tf32`.
        validate: Whether the build [checks the artifact against eager PyTorch](testing.md#validation).
        **kwargs: Common attributes, such as `visibility` and `tags`.
    """
    is_cuda = device == "cuda"
    (_torch_aot_cuda_library if is_cuda else _torch_aot_library)(
        name = name,
        model = model,
        dims = json.encode(dims),
        methods = methods,
        cpu = cpu,
        freeze = freeze,
        precision = precision,
        options = json.encode(options),
        validate = validate,
        device = json.encode(device),
        cuda_archs = json.encode(cuda_archs),
        **(gpu_compatibility(kwargs, to_build = True) if is_cuda else only_for_x86_64(kwargs))
    )
    debug_target(name, "torch_aot_library", kwargs, device = device)
