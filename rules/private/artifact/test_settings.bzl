"""The attributes and the settings file that the test rules share."""

load("//rules:providers.bzl", "TorchArtifactInfo")
load("//rules/private:attributes.bzl", "X86_RUNTIME")
load("//rules/private:python.bzl", "is_in_sdk", "python_program")
load("//rules/private:script.bzl", "in_runfiles")
load(":gpu.bzl", "for_running")

_TOLERANCES = ["atol", "min_cosine", "rtol"]

TOLERANCE_ATTRS = {name: attr.string(default = "null") for name in _TOLERANCES}
ARTIFACT_TEST_ATTRS = X86_RUNTIME | TOLERANCE_ATTRS | {
    "artifact": attr.label(mandatory = True, providers = [TorchArtifactInfo]),
    "runnable": attr.label(cfg = for_running),
}

def _decode_tolerance(ctx, attribute):
    given = json.decode(getattr(ctx.attr, attribute))
    for value in given.values() if type(given) == "dict" else [] if given == None else [given]:
        if type(value) not in ("int", "float") or value < 0 or (attribute == "min_cosine" and value > 1):
            limits = "from 0 to 1" if attribute == "min_cosine" else "from 0"
            fail("`{}` must be a number {}, or a dict of them by output; got {}".format(attribute, limits, repr(given)))
    return given

def encode_tolerances(rtol, atol, min_cosine):
    return dict(rtol = json.encode(rtol), atol = json.encode(atol), min_cosine = json.encode(min_cosine))

def decode_tolerances(ctx):
    return {name: _decode_tolerance(ctx, name) for name in _TOLERANCES}

def write_settings(ctx, settings):
    file = ctx.actions.declare_file(ctx.label.name + ".settings.json")
    ctx.actions.write(file, json.encode(settings))
    return file

def artifact_test_inputs(ctx, **more):
    """Writes the settings that either language's runner reads.

    Args:
        ctx: The context of a rule with ARTIFACT_TEST_ATTRS.
        **more: Settings for one runner.

    Returns:
        The settings file, and a depset of it and all that it names.
    """
    artifact = ctx.attr.artifact[TorchArtifactInfo]
    settings = write_settings(ctx, more | {
        "cases": artifact.cases.short_path,
        "manifest": artifact.manifest.short_path,
        "tolerances": decode_tolerances(ctx),
        "update_command": artifact.update_command,
    })
    return settings, depset([settings, artifact.cases], transitive = [artifact.files])

def pytest_program(ctx, *, module, libraries, settings, files, roots, runfiles = None):
    """Returns the DefaultInfo of a test that runs one of the modules in tools/torch_checks.

    Those of the import `roots` that belong to the SDK go on PYTHONPATH. The module adds the others.
    """
    return python_program(
        ctx,
        libraries = libraries,
        arguments = ["-m", "torch_checks", "--pyargs", "torch_checks." + module],
        env = {"TORCH_CHECK_SETTINGS": in_runfiles(ctx, settings)},
        files = files,
        runfiles = runfiles,
        more_roots = [root for root in roots if is_in_sdk(root)],
    )
