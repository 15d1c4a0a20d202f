"""Checks an artifact against eager PyTorch, in one of Bazel's validation actions.

Bazel runs such an action whenever it builds the artifact or anything that depends on it, and no
other action waits for it.
"""

load("@bazel_skylib//rules:common_settings.bzl", "BuildSettingInfo")
load("//rules/private/model:actions.bzl", "run_maybe_with_model")
load("//rules/private/sdk:transitions.bzl", "SKIPS_VALIDATION")

VALIDATION_ATTRS = {
    "validate": attr.bool(default = True),
    "_skips_validation": attr.label(default = SKIPS_VALIDATION),
}

ValidationInfo = provider(
    doc = "What it takes to validate a torchscript_module that holds this artifact.",
    fields = {
        "is_validated": "bool: whether it is validated itself.",
        "reduced_precision": "str or None: its `precision` or `quantize`.",
        "sdk_folders": "depset of struct: the wheels that its Python runtime needs.",
    },
)

def _skip_impl(_settings, _attr):
    return {SKIPS_VALIDATION: True}

# For a target that needs only an artifact's providers, or that must build even if the artifact is wrong.
without_validation = transition(implementation = _skip_impl, inputs = [], outputs = [SKIPS_VALIDATION])

def wants_validation(ctx):
    """Returns whether a rule with VALIDATION_ATTRS is to be validated."""
    return ctx.attr.validate and not ctx.attr._skips_validation[BuildSettingInfo].value

def declare_validation(ctx, *, manifest, files, cases, args = [], model = None, **kwargs):
    """Registers the action that validates an artifact.

    Args:
        ctx: The context of a rule with MODEL_ACTION_ATTRS.
        manifest: The artifact's manifest.
        files: A depset of the manifest and the files that it lists.
        cases: The file of validation cases.
        args: More arguments for the exporter.
        model: As for `run_model`, if loading the artifact may import the model's code.
        **kwargs: Passed to run_exporter.

    Returns:
        The content of the `_validation` output group.
    """
    passed = ctx.actions.declare_file(ctx.label.name + ".validated")
    run_maybe_with_model(
        ctx,
        model,
        command = "validate",
        args = args + ["--manifest", manifest, "--cases", cases, "--output", passed],
        inputs = files.to_list() + [cases],
        outputs = [passed],
        mnemonic = "ArtifactValidate",
        progress_message = "Checking %{label} against eager PyTorch",
        **kwargs
    )
    return depset([passed])
