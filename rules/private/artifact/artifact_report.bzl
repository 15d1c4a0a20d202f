"""The rule `artifact_report`, which compares artifacts with each other and with eager PyTorch."""

load("//rules:providers.bzl", "TorchArtifactInfo")
load("//rules/private:attributes.bzl", "display_label")
load("//rules/private:python.bzl", "PYTHON_ATTRS", "python_program")
load("//rules/private/sdk:transitions.bzl", "sdk_library")
load(":test_settings.bzl", "TOLERANCE_ATTRS", "decode_tolerances", "encode_tolerances", "write_settings")

def _decode_sizes(ctx):
    sizes = json.decode(ctx.attr.sizes)
    is_dicts = type(sizes) == "list" and all([type(each) == "dict" for each in sizes])
    if not is_dicts or not all([type(size) == "int" for each in sizes for size in each.values()]):
        fail('`sizes` must be a list such as [{{"batch": 1}}, {{"batch": 8}}], got {}'.format(repr(sizes)))
    return sizes

def _artifact_report_impl(ctx):
    targets = ctx.attr.artifacts
    if not targets:
        fail("`artifacts` must name at least one artifact")
    infos = [each[TorchArtifactInfo] for each in targets]
    model = infos[0].model
    for target, info in zip(targets, infos):
        if info.model.spec != model.spec:
            fail("`artifacts` must be of one model, but {} and {} are not".format(display_label(targets[0].label), display_label(target.label)))

    names = [each.label.name for each in targets] + ["eager"]
    settings = write_settings(ctx, {
        "artifacts": [
            {
                "cases": info.cases.short_path,
                "device": info.device,
                "manifest": info.manifest.short_path,
                "name": name if len([each for each in names if each == name]) == 1 else display_label(target.label),
            }
            for name, target, info in zip(names, targets, infos)
        ],
        "label": display_label(ctx.label),
        "model": model.spec.short_path,
        "model_name": display_label(model.spec.owner),
        "output": ctx.label.name.replace("/", "_") + "_results",
        "signature": model.signature.short_path,
        "sizes": _decode_sizes(ctx),
        "tolerances": decode_tolerances(ctx),
        "update_command": model.update_command,
    })
    return python_program(
        ctx,
        libraries = ctx.attr.program + [library for info in infos for library in info.py_runtime + info.py_backend],
        arguments = ["-m", ctx.attr.module, settings],
        env = {"MPLBACKEND": "svg"},  # A notebook sets a matplotlib back end that the SDK lacks.
        files = [depset([settings, model.spec, model.signature] + [info.cases for info in infos]), model.sources] +
                [info.files for info in infos] + [folder.files for folder in model.sdk_folders],
    )

# The benchmarks set `module` and `program`, to measure ONNX Runtime as well.
report = rule(
    implementation = _artifact_report_impl,
    attrs = PYTHON_ATTRS | TOLERANCE_ATTRS | {
        "artifacts": attr.label_list(providers = [TorchArtifactInfo]),
        "module": attr.string(default = "torch_report"),
        "program": sdk_library("//tools/torch_report"),
        "sizes": attr.string(),
    },
    executable = True,
)

def artifact_report(name, artifacts, sizes = [], rtol = None, atol = None, min_cosine = None, **kwargs):
    """Compares artifacts of one model with each other and with eager PyTorch.

    `bazel run` it. It prints tables, and writes `report.html` and `report.json` into `<name>_results`.

    Args:
        name: The target's name.
        artifacts: Artifact targets of one model.
        sizes: The sizes to measure at, such as `[{"batch": 1}, {"batch": 8}]`. By default the smallest, the typical, and each dim's largest.
        rtol: As for `py_artifact_test`. Only an artifact within tolerance can be named the fastest.
        atol: As for `py_artifact_test`.
        min_cosine: As for `py_artifact_test`.
        **kwargs: Common attributes, such as `visibility` and `tags`.
    """
    report(name = name, artifacts = artifacts, sizes = json.encode(sizes), **(encode_tolerances(rtol, atol, min_cosine) | kwargs))
