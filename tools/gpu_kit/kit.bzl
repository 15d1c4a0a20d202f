"""The rule that packs the GPU kit: its checks, models and prebuilt TVM artifacts, as one archive."""

load("@rules_python//python:py_info.bzl", "PyInfo")
load("//rules:providers.bzl", "TorchArtifactInfo", "TorchModelInfo")
load("//rules/private:script.bzl", "runfiles_path")  # buildifier: disable=bzl-visibility
load("//rules/private/deploy:archive.bzl", "ARCHIVE_ATTRS", "from_file", "write_archives")  # buildifier: disable=bzl-visibility
load("//rules/private/deploy:artifact_bundle.bzl", "program_contents")  # buildifier: disable=bzl-visibility

def _operator_artifacts(ctx, device):
    folder = ctx.actions.declare_directory(ctx.label.name + ".operators")
    ctx.actions.run(
        executable = ctx.executable._operator_tests,
        arguments = [folder.path, device, ctx.attr.operator_tests],
        outputs = [folder],
        mnemonic = "GpuKitOperators",
        progress_message = "Compiling TVM's operator tests for %{label}",
    )
    return folder

def _python_contents(ctx):
    """Returns the Python files by their paths in the archive, all under one import root."""
    libraries = [file for each in ctx.attr._libraries for file in each[PyInfo].transitive_sources.to_list()]
    contents = {}
    for file in libraries + ctx.files._more_files:
        for root in ["root/", "runtime/python/", "tools/gpu_kit/", "tools/"]:
            if root in file.short_path:
                contents["python/" + file.short_path.partition(root)[2]] = file
                break
    return contents

def _gpu_kit_impl(ctx):
    artifacts = {name: target[TorchArtifactInfo] for target, name in ctx.attr.artifacts.items()}
    models = {name: each.model for name, each in artifacts.items()} | {"wrapper": ctx.attr._wrapper[TorchModelInfo]}
    first = artifacts.values()[0]
    runner = first.cc_test_runner[DefaultInfo]
    index = ctx.actions.declare_file(ctx.label.name + ".index.json")
    ctx.actions.write(index, json.encode({
        "device": first.device,
        "models": artifacts.keys(),
        "references": {name: runfiles_path(ctx, each.references) for name, each in models.items() if each.references},
        "runner": "bin/" + runner.files_to_run.executable.basename,
        "specs": {name: runfiles_path(ctx, each.spec) for name, each in models.items()},
    }))

    contents = {"index.json": index, "operators": _operator_artifacts(ctx, first.device), "run": ctx.file._run}
    contents |= program_contents(ctx, runner) | _python_contents(ctx)
    for model in models.values():
        for file in model.sources.to_list() + [model.spec] + ([model.references] if model.references else []):
            contents["sources/" + runfiles_path(ctx, file)] = file
    for name, artifact in artifacts.items():
        contents["models/{}/signature.json".format(name)] = artifact.model.signature
        contents |= {"models/{}/{}".format(name, file.basename): file for file in artifact.files.to_list()}
    tar = ctx.actions.declare_file(ctx.label.name + ".tar.xz")
    return write_archives(ctx, {"gpu_kit/" + path: from_file(file) for path, file in contents.items()}, {"all": tar})

gpu_kit = rule(
    implementation = _gpu_kit_impl,
    attrs = ARCHIVE_ATTRS | {
        "artifacts": attr.label_keyed_string_dict(providers = [TorchArtifactInfo], doc = "TVM's artifacts, with their models' names."),
        "operator_tests": attr.string(doc = "Which of TVM's operator tests to take, as for pytest's -k. By default, all."),
        "_wrapper": attr.label(default = ":wrapper", providers = [TorchModelInfo], doc = "A torchscript_module, which the host builds around its own artifact."),
        "_libraries": attr.label_list(default = [":checks"]),
        "_operator_tests": attr.label(default = "//tests/unit/tvm:keep_artifacts", executable = True, cfg = "target"),
        "_run": attr.label(default = ":run", allow_single_file = True),
        "_more_files": attr.label_list(allow_files = True, default = ["//tools/torch_exporter:cpu_levels.bzl", "@torch_sdk_wheels_tvm//:python_runtime", "@torch_sdk_wheels_tvm_py312//:python_extension"]),
    },
)
