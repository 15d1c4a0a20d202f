"""The rule `torchscript_module`, which combines artifacts in one TorchScript file."""

load("@rules_cc//cc:cc_binary.bzl", "cc_binary")
load("@rules_cc//cc/common:cc_common.bzl", "cc_common")
load("@rules_cc//cc/common:cc_info.bzl", "CcInfo")
load("@rules_python//python:py_info.bzl", "PyInfo")
load("//rules:providers.bzl", "TorchArtifactInfo", "TorchModelInfo")
load("//rules/private:attributes.bzl", "X86_RUNTIME", "inherited", "is_identifier")
load("//rules/private:exporter.bzl", "exporter_attrs")
load("//rules/private:python.bzl", "import_roots", "library_files")
load("//rules/private/artifact:validation.bzl", "VALIDATION_ATTRS", "ValidationInfo", "declare_validation", "wants_validation", "without_validation")
load("//rules/private/model:actions.bzl", "run_model", "write_listing")
load("//rules/private/model:declaration.bzl", "MODEL_ATTRS", "declare_model", "describe_model", "model_info", "outside_of")
load("//rules/private/sdk:folder.bzl", "find_sdk_folders", "sdk_folders_of")
load("//rules/private/sdk:transitions.bzl", "as_python_runtime", "sdk_library", "with_sdk_cc")

_RUNTIME = Label("//runtime/cc:torchscript")

def _merged_runtimes(runtime, artifacts):
    return cc_common.merge_cc_infos(cc_infos = [runtime[CcInfo]] + [each.cc_runtime for each in artifacts if each.cc_runtime])

def _cc_runtimes_impl(ctx):
    return _merged_runtimes(ctx.attr._runtime, [each[TorchArtifactInfo] for each in ctx.attr.artifacts])

# Gives the module's own test runner the runtimes of just the back ends that the module holds.
_cc_runtimes = rule(
    implementation = _cc_runtimes_impl,
    attrs = {
        "artifacts": attr.label_list(providers = [TorchArtifactInfo], cfg = without_validation),
        "_runtime": attr.label(default = _RUNTIME),
    },
)

def _check_attributes(ctx):
    if ctx.attr.mode not in ("script", "trace"):
        fail('`mode` must be "script" or "trace", got {}'.format(repr(ctx.attr.mode)))
    for attribute in ["calibration", "strict"]:
        if getattr(ctx.attr, attribute):
            fail("`{}` would be ignored, since TorchScript neither exports nor quantizes. Set it on the artifacts' models".format(attribute))
    for keyword in ctx.attr.keywords:
        if not is_identifier(keyword):
            fail("`artifacts`: {} must be usable as a Python parameter".format(repr(keyword)))

def _validation(ctx, model, manifest, files, runtimes, runtime_folders):
    """Declares the validation. The runtimes of the held artifacts are staged like a model's own deps."""
    sdk_folders = depset(model.sdk_folders, transitive = [runtime_folders]).to_list()
    sources = outside_of(sdk_folders, depset(transitive = [model.sources] + [library_files(each) for each in runtimes]))
    listing = write_listing(ctx, sources, sdk_folders, ".validation_files.txt")
    return declare_validation(
        ctx,
        exporter = ctx.attr._script_exporter[DefaultInfo].files_to_run,
        manifest = manifest,
        files = files,
        cases = model.validation_cases,
        args = ["--imports"] + import_roots(runtimes),
        model = struct(listing = listing, sdk_folders = sdk_folders, sources = sources, spec = model.spec),
    )

def _torchscript_module_impl(ctx):
    _check_attributes(ctx)
    artifacts = {keyword: ctx.attr.artifacts[int(index)][TorchArtifactInfo] for keyword, index in ctx.attr.keywords.items()}
    held = artifacts.values()
    model = describe_model(ctx, {keyword: artifact.model for keyword, artifact in artifacts.items()})
    output, manifest = [ctx.actions.declare_file(ctx.label.name + suffix) for suffix in [".pt", ".manifest.json"]]
    args = ["--mode", ctx.attr.mode, "--output", output, "--manifest", manifest, "--signature", model.signature]
    for keyword, artifact in artifacts.items():
        args += ["--artifact", keyword, artifact.manifest]
    run_model(
        ctx,
        model,
        exporter = ctx.attr._script_exporter[DefaultInfo].files_to_run,
        command = "script",
        args = args,
        inputs = [file for artifact in held for file in artifact.files.to_list()],
        outputs = [output, manifest, model.signature],
        mnemonic = "TorchScriptCompile",
        progress_message = "Compiling %{label}",
    )
    inner = [each[ValidationInfo] for each in ctx.attr.artifacts]
    reduced_precision = ([kind for kind in ["int4", "int8", "bfloat16", "float16"] if kind in [each.reduced_precision for each in inner]] + [None])[0]
    runtime_folders = depset(transitive = [sdk_folders_of(ctx.attr._py_runtime)] + [each.sdk_folders for each in inner])
    info, files = model_info(ctx, model, reduced_precision = reduced_precision), depset([output, manifest])
    device = "cuda" if "cuda" in [artifact.device for artifact in held] else "cpu"
    runtimes = ctx.attr._py_runtime + [library for artifact in held for library in artifact.py_runtime]
    is_validated = wants_validation(ctx) and device == "cpu" and all([each.is_validated for each in inner])
    has_cc = all([artifact.cc_runtime for artifact in held])
    return [
        DefaultInfo(files = files, runfiles = ctx.runfiles(transitive_files = files)),
        OutputGroupInfo(_validation = _validation(ctx, info, manifest, files, runtimes, runtime_folders) if is_validated else depset()),
        ValidationInfo(is_validated = is_validated, reduced_precision = reduced_precision, sdk_folders = runtime_folders),
        info,
        TorchArtifactInfo(
            artifact = output,
            backend = "torchscript",
            cases = info.cases,
            cc_runtime = _merged_runtimes(ctx.attr._cc_runtime[0], held) if has_cc else None,
            cc_test_runner = ctx.attr.runner[0] if has_cc else None,
            device = device,
            files = files,
            manifest = manifest,
            model = info,
            py_backend = [],
            py_runtime = runtimes,
            py_test_runner = ctx.attr._py_test_runner[0],
            update_command = info.update_command,
        ),
    ]

_torchscript_module = rule(
    implementation = _torchscript_module_impl,
    attrs = MODEL_ATTRS | VALIDATION_ATTRS | X86_RUNTIME | exporter_attrs(_script_exporter = "torchscript_exporter") | {
        "artifacts": attr.label_list(providers = [TorchArtifactInfo]),
        "keywords": attr.string_dict(),  # Each maps to an index in `artifacts`, which cannot repeat a label.
        "mode": attr.string(),
        "runner": attr.label(executable = True, cfg = with_sdk_cc),
        "_cc_runtime": attr.label(default = _RUNTIME, cfg = with_sdk_cc),
        "_py_runtime": attr.label(default = "//runtime/python:torchscript", cfg = as_python_runtime, aspects = [find_sdk_folders]),
        "_py_test_runner": sdk_library("//tools/torch_checks:artifact_checks", providers = [PyInfo]),
    },
    provides = [TorchArtifactInfo, TorchModelInfo],
)

def torchscript_module(name, srcs, factory, artifacts, mode = "script", validate = True, **kwargs):
    """Scripts or traces a module that calls artifacts, into one `<name>.pt` that holds them, and `<name>.manifest.json`.

    It is an artifact itself. Its tests and references use the same module over the eager models.

    Args:
        name: The target's name.
        srcs: The module's Python files.
        factory: The class or function that makes the `nn.Module`. It gets each artifact as a keyword argument, to keep as a submodule.
        artifacts: Artifact targets, by keyword.
        mode: `script`, which keeps branches and loops, or `trace`. Neither needs a GPU.
        validate: Whether the build [checks the artifact against eager PyTorch](../how-to/test.md#validation).
        **kwargs: The other attributes of `torch_model`, except `strict`, `calibration` and `assets`, and common ones.
    """
    labels = depset([native.package_relative_label(label) for label in artifacts.values()]).to_list()
    helper = inherited(kwargs, manual = True) | {"visibility": ["//visibility:private"]}
    _cc_runtimes(name = name + ".runtimes", artifacts = labels, **helper)
    cc_binary(name = name + ".runner", deps = [name + ".runtimes", Label("//runtime/cc:test_runner_main")], **helper)
    declare_model(
        _torchscript_module,
        name = name,
        srcs = srcs,
        factory = factory,
        artifacts = labels,
        keywords = {keyword: str(labels.index(native.package_relative_label(label))) for keyword, label in artifacts.items()},
        mode = mode,
        validate = validate,
        runner = name + ".runner",
        **kwargs
    )
