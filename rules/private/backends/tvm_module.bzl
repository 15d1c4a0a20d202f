"""The rule `tvm_module`, which compiles a model with TVM, and its `.tune` target."""

load("@bazel_skylib//lib:paths.bzl", "paths")
load("@bazel_skylib//rules:common_settings.bzl", "BuildSettingInfo")
load("//rules:providers.bzl", "TorchArtifactInfo", "TorchModelInfo")
load("//rules/private:attributes.bzl", "decode_dict", "display_label", "inherited")
load("//rules/private:exporter.bzl", "compiler_env")
load("//rules/private:python.bzl", "PYTHON_ATTRS", "python_program")
load("//rules/private:script.bzl", "failing_script")
load("//rules/private:source_file.bzl", "if_present", "is_local_file")
load("//rules/private/artifact:build_artifact.bzl", "ARTIFACT_ATTRS", "artifact_attributes", "build_artifact", "narrowing_args")
load("//rules/private/artifact:debug_target.bzl", "debug_target")
load("//rules/private/artifact:gpu.bzl", "gpu_compatibility")
load("//rules/private/artifact:hardware.bzl", "CPU_ATTRS", "DEVICE_ATTRS", "cpu_args", "device_archs", "encode_cpu", "is_x86_64", "target_cpus")
load("//rules/private/artifact:precision.bzl", "precision_attrs", "precision_settings")
load("//rules/private/artifact:run_target.bzl", "run_target")
load("//rules/private/model:actions.bzl", "declare_cases")
load("//rules/private/sdk:transitions.bzl", "sdk_library")

_CPU_TYPE = Label(":tvm_type")
_CUDA_TYPE = Label(":tvm_cuda_type")
_NO_GPU_TUNING = 'Tuning is for the CPU. With `device = "cuda"`, leave out `tuning_log`.'
_ATTRS = ARTIFACT_ATTRS | DEVICE_ATTRS | CPU_ATTRS | precision_attrs("precision", "quantize") | {"tuning_log_name": attr.string()}

def _log_path(ctx):
    name = json.decode(ctx.attr.tuning_log_name)
    if name == None:
        return ""
    if not is_local_file(name) or not name.endswith(".json"):
        fail("`tuning_log` must name a .json file in this package, got {}".format(repr(name)))
    return paths.join(ctx.label.package, name.removeprefix(":"))

def _cpus(ctx):
    cpus = target_cpus(ctx, is_int8 = bool(ctx.attr.quantize))
    return cpus if device_archs(ctx) == None else cpus[:1]

def _tune_command(ctx, label):
    """Returns the command that runs `label`, with any flag that chose the CPU, since a log is for one CPU."""
    is_from_flag = ctx.attr._cpu[BuildSettingInfo].value and not ctx.attr.cpu
    flag = " --@rules_torch_export//rules/settings:cpu=" + ",".join(_cpus(ctx)) if is_from_flag else ""
    return "bazel run{} {}".format(flag, label)

def _tvm_module_impl(ctx):
    path, archs = _log_path(ctx), device_archs(ctx)
    if path and archs != None:
        fail(_NO_GPU_TUNING)

    # A log fits only the x86-64 CPU that it was tuned on, so other platforms ignore it.
    path = path if is_x86_64(ctx) else ""
    command = _tune_command(ctx, display_label(ctx.label) + ".tune")
    if path and not ctx.files.tuning_log:
        # buildifier: disable=print
        print("{} does not exist yet, so the module is not tuned. To write it: {}".format(path, command))
    return build_artifact(
        ctx,
        toolchain_type = _CPU_TYPE if archs == None else _CUDA_TYPE,
        cpu = _cpus(ctx),
        variant_suffix = ".so",
        cuda_archs = archs,
        settings = precision_settings(ctx) | ({"tune_command": command} if path else {}),
        extra_inputs = {"tuning_log": file for file in ctx.files.tuning_log if path},
    )

_RULE = dict(
    implementation = _tvm_module_impl,
    attrs = _ATTRS | {"tuning_log": attr.label_list(allow_files = True)},
    provides = [TorchArtifactInfo],
)
_tvm_module = rule(toolchains = [_CPU_TYPE], **_RULE)
_tvm_cuda_module = rule(toolchains = [_CUDA_TYPE], **_RULE)

def _tune_impl(ctx):
    path = _log_path(ctx)
    if device_archs(ctx) != None:
        return failing_script(ctx, _NO_GPU_TUNING)
    if not path:
        name = ctx.label.name.removesuffix(".tune")
        return failing_script(ctx, 'First give the module `tuning_log = "{}.tuning.json"`.'.format(name))
    if ctx.label.workspace_name:
        return failing_script(ctx, "The module belongs to another repository. Tune it there.")
    model, narrowing = ctx.attr.model[TorchModelInfo], narrowing_args(ctx)
    files = {
        "--examples": declare_cases(ctx, model, "examples", narrowing),
        "--graph": model.graph,
        "--signature": model.signature,
        "--weights": model.weights,
    }
    settings = cpu_args(_cpus(ctx)[0], _cpus(ctx)) + ["--options", json.encode(decode_dict(ctx, "options")), "--log", path]
    settings += ["--settings", json.encode(precision_settings(ctx))]
    return python_program(
        ctx,
        libraries = ctx.attr._tuner,
        arguments = ["-m", "torch_exporter.backends.tvm.tuning"] + narrowing + settings + [word for pair in files.items() for word in pair],
        env = compiler_env(ctx, ctx.files._compiler),
        files = [depset(files.values() + ctx.files._compiler)],
    )

# This rule does not depend on the module, since a stale log keeps that from building.
_tune = rule(
    implementation = _tune_impl,
    attrs = _ATTRS | PYTHON_ATTRS | {
        "_compiler": attr.label(default = "@torch_sdk_compiler//:folder"),
        "_tuner": sdk_library("//tools/torch_exporter/backends/tvm:tuner"),
    },
    executable = True,
)

def tvm_module(name, model, dims = {}, methods = [], cpu = None, tuning_log = None, options = {}, device = "cpu", cuda_archs = None, precision = None, quantize = None, validate = True, keep_float = [], **kwargs):
    """Compiles a model with TVM, into `<name>.so`, `<name>.weights.safetensors` and `<name>.manifest.json`.

    Each CPU level beyond the lowest adds a library, such as `<name>.x86-64-v4.so`.
    `bazel run :<name>.tune -- --trials N` writes `tuning_log`. The output group `debug_files` holds
    the Relax module and its kernels.

    Args:
        name: The target's name.
        model: A `torch_model`.
        dims: Narrower ranges for the model's dims. A single size makes a dim static. Schedules are chosen for the typical sizes.
        methods: The model's methods to keep. By default, all of them.
        cpu: The CPU level, or a list of them from which loading picks the best: `x86-64`, `x86-64-v2`, `x86-64-v3` (AVX2), `x86-64-v4` (AVX-512) or `x86-64-v4-vnni`. The default is `["x86-64-v3", "x86-64-v4"]`, with VNNI in the second if `quantize` is set. For aarch64 it is `armv8-a`. It overrides `--@rules_torch_export//rules/settings:cpu`.
        tuning_log: The `.json` file in this package that holds schedules tuned for the typical sizes. It need not exist yet.
        options: `{"winograd": N}` sets the largest output tile of Winograd's algorithm for 3x3 float32 convolutions. The default is 4. A tile of 2 is slower but rounds less, and 0 turns the algorithm off.
        device: `cpu` or `cuda`. Neither needs a GPU to build.
        cuda_archs: The GPUs' compute capabilities, such as `[80, 90]`. By default, every current one. Later GPUs can run the module too. It overrides `--@rules_torch_export//rules/settings:cuda_archs`.
        precision: `bfloat16` or `float16` stores the weights of matmuls and convolutions in that dtype, which halves what a call reads. Arithmetic stays float32.
        quantize: `"int8"` runs matmuls and convolutions with dynamic quantization, which needs no calibration. `"int4"` also stores the weights of linear layers [in 4 bits](../how-to/precision.md#int4). Both require `x86-64-v3` or higher.
        validate: Whether the build [checks the artifact against eager PyTorch](../how-to/test.md#validation).
        keep_float: The submodules that `quantize` leaves in float, by their names in `named_modules()` or by patterns such as `*.head`. `bazel run :<name>.debug` ranks the candidates.
        **kwargs: Common attributes, such as `visibility` and `tags`.
    """
    shared = artifact_attributes(model, dims, methods, options, validate) | dict(
        cpu = encode_cpu(cpu),
        keep_float = keep_float,
        precision = precision,
        quantize = quantize,
        device = json.encode(device),
        cuda_archs = json.encode(cuda_archs),
        tuning_log_name = json.encode(tuning_log),
    )
    module, common = (_tvm_cuda_module, gpu_compatibility(kwargs, to_build = False)) if device == "cuda" else (_tvm_module, kwargs)
    module(name = name, tuning_log = if_present(tuning_log), **(shared | common))
    _tune(name = name + ".tune", **(shared | inherited(kwargs, manual = True)))
    debug_target(name, "tvm_module", kwargs, device = device, tune_command = None)
    run_target(name, kwargs)
