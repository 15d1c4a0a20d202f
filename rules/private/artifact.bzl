"""The attributes, actions and providers that all artifact rules share."""

load("//rules:providers.bzl", "TorchArtifactInfo", "TorchModelInfo")
load(":attributes.bzl", "decode_dict", "decode_dims")
load(":exporter.bzl", "run_exporter")
load(":model_actions.bzl", "MODEL_ACTION_ATTRS", "declare_cases")
load(":target.bzl", "TARGET_ATTRS", "target_cpu")

ARTIFACT_ATTRS = MODEL_ACTION_ATTRS | TARGET_ATTRS | {
    "dims": attr.string(),
    "methods": attr.string_list(),
    "model": attr.label(mandatory = True, providers = [TorchModelInfo]),
    "options": attr.string(),
}

def _compile_resources(_os, _input_count):
    return {"cpu": 1, "memory": 3072}

def build_artifact(ctx, *, toolchain_type, suffixes, settings = {}, compile_needs_weights = False):
    """Compiles the rule's model and links its weights in.

    Args:
        ctx: The context of a rule with ARTIFACT_ATTRS.
        toolchain_type: The back end's toolchain type.
        suffixes: Those of the files to make, starting with the artifact's own.
        settings: The rule's own attributes, for the exporter.
        compile_needs_weights: Whether the compiler sees the weights, and so runs when they change.

    Returns:
        The rule's providers.
    """
    backend = ctx.toolchains[toolchain_type]
    model = ctx.attr.model[TorchModelInfo]
    dims = decode_dims(ctx, model.dims)
    narrowing = ["--dims", json.encode(dims), "--methods", json.encode(ctx.attr.methods)]
    outputs = [ctx.actions.declare_file(ctx.label.name + suffix) for suffix in suffixes]
    manifest = ctx.actions.declare_file(ctx.label.name + ".manifest.json")
    code = ctx.actions.declare_directory(ctx.label.name + ".code")
    debug_files = ctx.actions.declare_directory(ctx.label.name + ".debug_files")

    common = ctx.actions.args().add("--backend", backend.exporter_module).add("--code", code.path)
    args = ctx.actions.args().add_all(narrowing).add("--debug-files", debug_files.path)
    args.add("--graph", model.graph).add("--signature", model.signature)
    args.add("--cpu", target_cpu(ctx))
    args.add("--settings", json.encode(settings)).add("--options", json.encode(decode_dict(ctx, "options")))
    weights = [model.weights] if compile_needs_weights else []
    args.add_all("--weights", weights)
    run_exporter(
        ctx,
        exporter = backend.exporter,
        command = "compile",
        args = [common, args],
        inputs = depset([model.graph, model.signature] + weights),
        outputs = [code, debug_files],
        mnemonic = backend.compile_mnemonic,
        progress_message = "Compiling %{label}",
        resource_set = _compile_resources,
        toolchain = toolchain_type,
    )
    run_exporter(
        ctx,
        exporter = backend.exporter,
        command = "link",
        args = [common, ctx.actions.args().add("--weights", model.weights).add("--manifest", manifest).add_all("--outputs", outputs)],
        inputs = depset([code, model.weights]),
        outputs = outputs + [manifest],
        mnemonic = "ArtifactLink",
        progress_message = "Linking weights into %{label}",
        toolchain = toolchain_type,
    )

    files = depset(outputs + [manifest])
    return [
        DefaultInfo(files = files, runfiles = ctx.runfiles(transitive_files = files)),
        OutputGroupInfo(debug_files = depset([debug_files])),
        TorchArtifactInfo(
            artifact = outputs[0],
            backend = backend.backend,
            cases = declare_cases(ctx, model, narrowing) if dims or ctx.attr.methods else model.cases,
            cc_runtime = backend.cc_runtime,
            cc_test_runner = backend.cc_test_runner,
            files = files,
            manifest = manifest,
            py_runtime = backend.py_runtime,
            py_test_runner = backend.py_test_runner,
            update_command = model.update_command,
        ),
    ]
