"""The attributes, actions and providers that all artifact rules share."""

load("//rules:providers.bzl", "TorchArtifactInfo", "TorchModelInfo")
load("//rules/private:attributes.bzl", "decode_dict", "decode_dims", "display_label")
load("//rules/private:exporter.bzl", "run_exporter")
load("//rules/private/model:actions.bzl", "MODEL_ACTION_ATTRS", "declare_cases", "declare_samples", "run_model")
load(":debug_target.bzl", "CompilingInfo")
load(":gpu.bzl", "on_the_gpu")
load(":hardware.bzl", "PLATFORM_ATTRS", "is_x86_64")
load(":validation.bzl", "VALIDATION_ATTRS", "ValidationInfo", "declare_validation", "wants_validation")

ARTIFACT_ATTRS = MODEL_ACTION_ATTRS | PLATFORM_ATTRS | VALIDATION_ATTRS | {
    "dims": attr.string(default = "{}"),
    "methods": attr.string_list(),
    "model": attr.label(mandatory = True, providers = [TorchModelInfo]),
    "options": attr.string(default = "{}"),
}

def _compile_resources(_os, _input_count):
    return {"cpu": 1, "memory": 3072}

def narrowing_args(ctx):
    """The exporter's arguments for the rule's `dims` and `methods`."""
    dims = decode_dims(ctx, ctx.attr.model[TorchModelInfo].dims)
    return ["--dims", json.encode(dims), "--methods", json.encode(ctx.attr.methods)]

def build_artifact(ctx, *, toolchain_type, suffixes = None, cpu = None, cuda_archs = None, on_gpu = False, settings = {}, compile_needs = [], extra_inputs = {}, output_groups = {}, py_deps = []):
    """Compiles the rule's model, links its weights in, and validates the result.

    Args:
        ctx: The context of a rule with ARTIFACT_ATTRS.
        toolchain_type: The back end's toolchain type.
        suffixes: The suffixes of the files to make, if they differ from the back end's usual ones.
        cpu: The CPU to compile for, if the artifact holds machine code.
        cuda_archs: The GPUs to compile for. None is for the CPU, and an empty list leaves it to the back end.
        on_gpu: Whether the compiler needs a GPU. The rule must then have GPU_EXEC_GROUPS and ON_GPU_ATTRS.
        settings: The rule's own attributes, for the exporter.
        compile_needs: What the compiler sees besides the graph, and so runs again for: any of
            "weights", "examples", "calibration" and "model", which is the user's code.
        extra_inputs: More files for the compiler, by a name that its back end knows.
        output_groups: The suffix of one more file that the compiler writes, by output group.
        py_deps: Python libraries that loading needs, besides the runtime.

    Returns:
        The rule's providers.
    """
    backend = ctx.toolchains[toolchain_type]
    suffixes = suffixes or backend.suffixes
    model = ctx.attr.model[TorchModelInfo]
    if not model.graph:
        fail("`model` must be a torch_model. A torchscript_module is an artifact, and cannot be compiled again")
    narrowing = narrowing_args(ctx)
    is_narrowed = decode_dict(ctx, "dims") or ctx.attr.methods
    outputs = [ctx.actions.declare_file(ctx.label.name + suffix) for suffix in suffixes]
    manifest = ctx.actions.declare_file(ctx.label.name + ".manifest.json")
    code = ctx.actions.declare_directory(ctx.label.name + ".code")
    debug_files = ctx.actions.declare_directory(ctx.label.name + ".debug_files")
    extras = {group: ctx.actions.declare_file(ctx.label.name + suffix) for group, suffix in output_groups.items()}

    inputs = {name: getattr(model, name) for name in ["graph", "signature"] + compile_needs if name != "model"}
    if "examples" in inputs and is_narrowed:
        inputs["examples"] = declare_samples(ctx, model, "examples", narrowing)
    common = ["--backend", backend.module, "--code", code]
    options = decode_dict(ctx, "options")
    compiling = narrowing + ["--settings", json.encode(settings), "--options", json.encode(options)] + (["--cpu", cpu] if cpu else [])
    is_cuda = cuda_archs != None
    compiling += ["--cuda-archs"] + [str(arch) for arch in cuda_archs] if is_cuda else []
    compiling += [word for name, file in extra_inputs.items() for word in ["--extra-input", name, file]]
    placement, sees_gpu = (on_the_gpu(ctx, cuda_archs), ["--on-gpu"]) if on_gpu else ({"toolchain": toolchain_type}, [])
    args = common + compiling + ["--debug-files", debug_files] + sees_gpu
    for name, file in inputs.items():
        args += ["--" + name, file]
    for group, file in extras.items():
        args += ["--extra-output", group, file]
    compile_action = dict(
        exporter = backend.exporter,
        command = "compile",
        args = args,
        inputs = inputs.values() + extra_inputs.values(),
        outputs = [code, debug_files] + extras.values(),
        mnemonic = backend.compile_mnemonic,
        progress_message = "Compiling %{label}",
        resource_set = _compile_resources,
    ) | placement
    if "model" in compile_needs:
        run_model(ctx, model, **compile_action)
    else:
        run_exporter(ctx, **compile_action)
    run_exporter(
        ctx,
        exporter = backend.exporter,
        command = "link",
        args = common + ["--weights", model.weights, "--manifest", manifest, "--outputs"] + outputs,
        inputs = depset([code, model.weights]),
        outputs = outputs + [manifest],
        mnemonic = "ArtifactLink",
        progress_message = "Linking weights into %{label}",
        toolchain = toolchain_type,
    )

    files = depset(outputs + [manifest])
    narrowed_to = settings.get("precision") or settings.get("quantize")
    validation = depset()

    # The build machine runs x86-64, and has a GPU only if the compiler needs one.
    if wants_validation(ctx) and (on_gpu or not is_cuda) and is_x86_64(ctx):
        own = narrowing + (["--narrowed-to", narrowed_to] if narrowed_to else [])
        validation = declare_validation(
            ctx,
            manifest = manifest,
            files = files,
            cases = declare_samples(ctx, model, "validation-cases", own) if is_narrowed or narrowed_to else model.validation_cases,
            args = ["--debug-command", "bazel run {}.debug".format(display_label(ctx.label))] + sees_gpu,
            model = model if "model" in compile_needs else None,
            exporter = backend.exporter,
            **placement
        )
    debugging = compiling + ["--backend", backend.module, "--suffixes"] + suffixes + (["--on-gpu"] if is_cuda else [])
    hardware = {"cpu": cpu, "cuda_archs": cuda_archs or None}
    return [
        CompilingInfo(
            arguments = None if "model" in compile_needs else debugging,
            attributes = hardware | {"options": options or None} | settings,
            backend = backend,
        ),
        DefaultInfo(files = files, runfiles = ctx.runfiles(transitive_files = files)),
        OutputGroupInfo(_validation = validation, debug_files = depset([debug_files]), **{group: depset([file]) for group, file in extras.items()}),
        TorchArtifactInfo(
            artifact = outputs[0],
            backend = backend.name_in_manifests,
            cases = declare_cases(ctx, model, narrowing) if is_narrowed else model.cases,
            cc_runtime = backend.cc_runtime,
            cc_test_runner = backend.cc_test_runner,
            device = "cuda" if is_cuda else "cpu",
            files = files,
            manifest = manifest,
            model = model,
            py_runtime = [backend.py_runtime] + py_deps if backend.py_runtime else [],
            py_test_runner = backend.py_test_runner,
            update_command = model.update_command,
        ),
        ValidationInfo(is_validated = bool(validation), narrowed_to = narrowed_to, sdk_folders = backend.py_runtime_folders),
    ]
