"""The `.run` target of an artifact, which tries it on text, an image or a sound file."""

load("//rules:providers.bzl", "TorchArtifactInfo")
load("//rules/private:attributes.bzl", "inherited")
load("//rules/private:python.bzl", "PYTHON_ATTRS", "python_program")
load("//rules/private:script.bzl", "failing_script")

def _run_impl(ctx):
    artifact = ctx.attr.artifact[TorchArtifactInfo]
    if not artifact.model.pipeline:
        return failing_script(ctx, "Only a huggingface_model has a tokenizer or processor to run on. Call this artifact with torch_artifacts.load.")
    return python_program(
        ctx,
        libraries = [artifact.model.pipeline] + artifact.py_runtime,
        arguments = ["-m", "torch_artifacts.tasks.pipelines", artifact.manifest],
        files = [artifact.files],
    )

_run = rule(
    implementation = _run_impl,
    attrs = PYTHON_ATTRS | {"artifact": attr.label(providers = [TorchArtifactInfo])},
    executable = True,
)

def run_target(name, common):
    """Declares `<name>.run`, which runs the [pipeline](../how-to/huggingface.md) of a `huggingface_model` on its arguments.

    Args:
        name: The artifact's name.
        common: The macro's `**kwargs`, such as `visibility` and `tags`.
    """
    _run(name = name + ".run", artifact = name, **inherited(common, manual = True))
