"""The `.test` target of a torch_model, which checks eager PyTorch against the references."""

load("//rules:providers.bzl", "TorchModelInfo")
load("//rules/private:python.bzl", "PYTHON_ATTRS")
load("//rules/private:script.bzl", "runfiles_path")
load("//rules/private/artifact:test_settings.bzl", "pytest_program", "write_settings")
load("//rules/private/sdk:transitions.bzl", "sdk_library")

def _model_test_impl(ctx):
    model = ctx.attr.model[TorchModelInfo]
    files = {"cases": model.cases, "precision": model.graph or model.signature, "model": model.spec, "signature": model.signature}
    settings = write_settings(ctx, {key: file.short_path for key, file in files.items()} | {"update_command": model.update_command})
    return pytest_program(
        ctx,
        module = "model_test",
        libraries = ctx.attr._checks,
        roots = [runfiles_path(ctx, file) for folder in model.sdk_folders for file in folder.files.to_list()],
        settings = settings,
        files = [depset([settings] + files.values()), model.sources] + [folder.files for folder in model.sdk_folders],
    )

model_test = rule(
    implementation = _model_test_impl,
    attrs = PYTHON_ATTRS | {
        "model": attr.label(mandatory = True, providers = [TorchModelInfo]),
        "_checks": sdk_library("//tools/torch_checks:model_checks"),
    },
    test = True,
)
