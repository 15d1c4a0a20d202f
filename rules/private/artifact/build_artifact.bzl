"""The attributes, actions and providers that all artifact rules share."""

load("@bazel_skylib//lib:paths.bzl", "paths")
load("//rules:providers.bzl", "TorchArtifactInfo", "TorchModelInfo")
load("//rules/private:attributes.bzl", "decode_dict", "decode_dims", "display_label")
load("//rules/private:exporter.bzl", "run_exporter")
load("//rules/private/model:actions.bzl", "MODEL_ACTION_ATTRS", "declare_cases", "run_maybe_with_model")
load(":debug_target.bzl", "DebugInfo")
load(":gpu.bzl", "on_the_gpu")
load(":hardware.bzl", "PLATFORM_ATTRS", "cpu_args", "is_x86_64")
load(":validation.bzl", "VALIDATION_ATTRS", "ValidationInfo", "declare_validation", "wants_validation")

ARTIFACT_ATTRS = MODEL_ACTION_ATTRS | PLATFORM_ATTRS | VALIDATION_ATTRS | {
    "dims": attr.string(default = "{}"),
    "methods": attr.string_list(),
    "model": attr.label(mandatory = True, providers = [TorchModelInfo]),
    "options": attr.string(default = "{}"),
}

def artifact_attributes(model, dims, methods, options, validate):
    """Returns the values of ARTIFACT_ATTRS, for an artifact's macro to pass to its rule.

    Args:
        model: As for `tvm_module`.
        dims: As for `tvm_module`.
        methods: As for `tvm_module`.
        options: The user's settings for the compiler, which the back end gets as `request.options`.
        validate: As for `tvm_module`.
    """
    return dict(model = model, dims = json.encode(dims), methods = methods, options = json.encode(options), validate = validate)

def _compile_resources(_os, _input_count):
    return {"cpu": 1, "memory": 3072}

def narrowing_args(ctx):
    """Checks the rule's `dims` against the model's.

    Args:
        ctx: The context of a rule with ARTIFACT_ATTRS.

    Returns:
        The exporter's arguments for `dims` and `methods`.
    """
    model_dims = ctx.attr.model[TorchModelInfo].dims
    pinned = [name for name, (low, _, high) in (model_dims or {}).items() if low == high]
    dims = {name: sizes for name, sizes in decode_dims(ctx, model_dims).items() if name not in pinned}
    return ["--dims", json.encode(dims), "--methods", json.encode(ctx.attr.methods)]

def _is_narrowed(ctx):
    return decode_dict(ctx, "dims") or ctx.attr.methods

def _model_inputs(ctx, compile_inputs):
    """Returns the model's files that the compiler reads, by the exporter's flag."""
    model = ctx.attr.model[TorchModelInfo]
    inputs = {name: getattr(model, name) for name in ["graph", "signature"] + compile_inputs if name != "model"}
    if "examples" in inputs and _is_narrowed(ctx):
        inputs["examples"] = declare_cases(ctx, model, "examples", narrowing_args(ctx))
    return inputs

def _compile(ctx, backend, args, inputs, output_groups, variant = "", **kwargs):
    """Registers a compile action. Returns the folder of code, and the other outputs by group."""
    stem = ctx.label.name + (variant and "." + variant)
    code, debug_files = [ctx.actions.declare_directory(stem + suffix) for suffix in [".code", ".debug_files"]]
    extras = {group: ctx.actions.declare_file(stem + suffix) for group, suffix in output_groups.items()}
    args = args + ["--code", code, "--debug-files", debug_files, "--record-blockers"]
    args += [word for group, file in extras.items() for word in ["--extra-output", group, file]]
    run_maybe_with_model(
        ctx,
        exporter = backend.exporter,
        command = "compile",
        args = args,
        inputs = inputs,
        outputs = [code, debug_files] + extras.values(),
        mnemonic = backend.compile_mnemonic,
        progress_message = "Compiling %{label}" + (variant and " for " + variant),
        resource_set = _compile_resources,
        **kwargs
    )
    return code, extras | {"debug_files": debug_files}

def _explain(ctx, toolchain_type, code):
    """Registers the action that reports what the compiler refused. Returns the file that it writes.

    It alone reads the source lines, so that moving a line neither compiles nor links again.
    """
    lines, output = ctx.attr.model[TorchModelInfo].lines, ctx.actions.declare_file(ctx.label.name + ".supported")
    run_exporter(
        ctx,
        exporter = ctx.toolchains[toolchain_type].exporter,
        command = "explain",
        args = ["--code", code, "--lines", lines, "--output", output],
        inputs = [code, lines],
        outputs = [output],
        unused_inputs_list = output,
        mnemonic = "ArtifactExplain",
        progress_message = "Checking the operators of %{label}",
        toolchain = toolchain_type,
    )
    return output

def _link(ctx, toolchain_type, code, suffixes, variants, variant_suffix):
    """Registers the link action. Returns the artifact's files, and its manifest."""
    backend, model = ctx.toolchains[toolchain_type], ctx.attr.model[TorchModelInfo]
    outputs = [ctx.actions.declare_file(ctx.label.name + suffix) for suffix in suffixes]
    manifest = ctx.actions.declare_file(ctx.label.name + ".manifest.json")
    args = ["--backend", backend.module, "--code", code, "--weights", model.weights, "--manifest", manifest, "--outputs"] + outputs
    for cpu, folder in variants.items():
        args += ["--variant", cpu, folder]
        if variant_suffix:
            outputs.append(ctx.actions.declare_file("{}.{}{}".format(ctx.label.name, cpu, variant_suffix)))
            args += ["--variant-output", cpu, outputs[-1]]
    for asset in model.assets:
        outputs.append(ctx.actions.declare_file("{}.assets/{}".format(ctx.label.name, asset.basename)))
        args += ["--asset", paths.relativize(outputs[-1].path, manifest.dirname), asset]
    run_exporter(
        ctx,
        exporter = backend.exporter,
        command = "link",
        args = args,
        inputs = [code, model.weights, _explain(ctx, toolchain_type, code)] + variants.values() + model.assets,
        outputs = outputs + [manifest],
        mnemonic = "ArtifactLink",
        progress_message = "Linking weights into %{label}",
        toolchain = toolchain_type,
    )
    return outputs, manifest

def _validation_cases(ctx, model, reduced_precision):
    if not _is_narrowed(ctx) and not reduced_precision:
        return model.validation_cases
    return declare_cases(ctx, model, "validation-cases", narrowing_args(ctx) + (["--reduced-precision", reduced_precision] if reduced_precision else []))

def build_artifact(ctx, *, toolchain_type, suffixes = None, cpu = None, variant_suffix = None, cuda_archs = None, on_gpu = False, settings = {}, compile_inputs = [], extra_inputs = {}, output_groups = {}, py_deps = []):
    """Compiles the rule's model, links its weights in, and validates the result.

    Args:
        ctx: The context of a rule with ARTIFACT_ATTRS.
        toolchain_type: The back end's toolchain type.
        suffixes: The suffixes of the files to make, if they differ from the back end's usual ones.
        cpu: The CPU level from `target_cpu`, if the artifact holds machine code. It may be a list from the lowest level, if the back end's `link` takes `variants`.
        variant_suffix: The suffix of the file that each further CPU level gets. Without it, their code goes into the main file.
        cuda_archs: The GPUs to compile for. None is for the CPU, and an empty list leaves it to the back end.
        on_gpu: Whether the compiler needs a GPU. Only the built-in rules that have GPU_EXEC_GROUPS and ON_GPU_ATTRS can set it.
        settings: The rule's own attributes, which the back end gets as `request.settings`.
        compile_inputs: What the compiler reads besides the graph: any of "weights", "examples",
            "calibration" and "model", which is the user's code. A change to one compiles again.
        extra_inputs: More files for the compiler, by a name that the back end knows.
        output_groups: For each output group, the suffix of one more file that the compiler writes.
        py_deps: Python libraries that loading needs, besides the runtime.

    Returns:
        The rule's providers.
    """
    backend, model = ctx.toolchains[toolchain_type], ctx.attr.model[TorchModelInfo]
    if not model.graph:
        fail("`model` must be a torch_model. A torchscript_module is an artifact, and cannot be compiled again")
    suffixes, options, is_cuda = suffixes or backend.suffixes, decode_dict(ctx, "options"), cuda_archs != None
    args = narrowing_args(ctx) + ["--backend", backend.module, "--settings", json.encode(settings), "--options", json.encode(options)]
    args += ["--cuda-archs"] + [str(arch) for arch in cuda_archs] if is_cuda else []
    args += [word for name, file in extra_inputs.items() for word in ["--extra-input", name, file]]
    placement, gpu_flag = (on_the_gpu(ctx, cuda_archs), ["--on-gpu"]) if on_gpu else ({"toolchain": toolchain_type}, [])

    cpus = cpu if type(cpu) == "list" else [cpu]
    inputs = _model_inputs(ctx, compile_inputs)
    compile_args = args + gpu_flag + [word for name, file in inputs.items() for word in ["--" + name, file]]
    compiled = {
        each: _compile(
            ctx,
            backend,
            args = compile_args + cpu_args(each, cpus),
            inputs = inputs.values() + extra_inputs.values(),
            output_groups = output_groups,
            variant = "" if each == cpus[0] else each,
            model = model if "model" in compile_inputs else None,
            **placement
        )
        for each in cpus
    }
    code, groups = compiled[cpus[0]]
    outputs, manifest = _link(ctx, toolchain_type, code, suffixes, {each: compiled[each][0] for each in cpus[1:]}, variant_suffix)
    files = depset(outputs + [manifest])

    reduced_precision = settings.get("precision") or settings.get("quantize")
    validation = depset()

    # The build machine runs x86-64, and has a GPU only if the compiler needs one.
    if wants_validation(ctx) and (on_gpu or not is_cuda) and is_x86_64(ctx):
        validation = declare_validation(
            ctx,
            manifest = manifest,
            files = files,
            cases = _validation_cases(ctx, model, reduced_precision),
            args = ["--debug-command", "bazel run {}.debug".format(display_label(ctx.label))] + gpu_flag,
            model = model if "model" in compile_inputs else None,
            exporter = backend.exporter,
            **placement
        )
    return [
        DebugInfo(
            arguments = None if "model" in compile_inputs else args + cpu_args(cpus[0], cpus) + ["--suffixes"] + suffixes + (["--on-gpu"] if is_cuda else []),
            attributes = {"cpu": cpus[0], "cuda_archs": cuda_archs or None, "options": options or None} | settings,
            backend = backend,
        ),
        DefaultInfo(files = files, runfiles = ctx.runfiles(transitive_files = files)),
        OutputGroupInfo(_validation = validation, **{group: depset([own[group] for _, own in compiled.values()]) for group in groups}),
        TorchArtifactInfo(
            artifact = outputs[0],
            backend = backend.name_in_manifests,
            cases = declare_cases(ctx, model, "cases", narrowing_args(ctx)) if _is_narrowed(ctx) else model.cases,
            cc_runtime = backend.cc_runtime,
            cc_test_runner = backend.cc_test_runner,
            device = "cuda" if is_cuda else "cpu",
            files = files,
            manifest = manifest,
            model = model,
            py_backend = [backend.library],
            py_runtime = [backend.py_runtime] + py_deps if backend.py_runtime else [],
            py_test_runner = backend.py_test_runner,
            update_command = model.update_command,
        ),
        ValidationInfo(is_validated = bool(validation), reduced_precision = reduced_precision, sdk_folders = backend.py_runtime_folders),
    ]
