"""The rule `py_artifact_test`, which checks an artifact from Python."""

load("//rules:providers.bzl", "TorchArtifactInfo")
load("//rules/private:attributes.bzl", "needing_a_runtime")
load("//rules/private:python.bzl", "PYTHON_ATTRS", "import_roots", "library_files")
load("//rules/private:script.bzl", "runfiles_path")
load("//rules/private/sdk:transitions.bzl", "sdk_library")
load(":gpu.bzl", "GPU_EXEC_GROUPS", "test_placement")
load(":test_settings.bzl", "ARTIFACT_TEST_ATTRS", "artifact_test_inputs", "encode_tolerances", "pytest_program")

def _py_artifact_test_impl(ctx):
    artifact = ctx.attr.artifact[TorchArtifactInfo]

    # A model's libraries may have more roots than PYTHONPATH can hold.
    roots = import_roots(artifact.py_runtime)
    settings, libraries, files = {"imports": roots}, [artifact.py_test_runner], [library_files(library) for library in artifact.py_runtime]
    model = artifact.model
    if model.metric:
        # Only then does the test hold the model's code, and run again when that changes.
        settings["model"] = model.spec.short_path
        libraries += ctx.attr._model_loader
        files += [depset([model.spec]), model.sources] + [folder.files for folder in model.sdk_folders]
        roots = roots + [runfiles_path(ctx, file) for folder in model.sdk_folders for file in folder.files.to_list()]
    settings_file, inputs = artifact_test_inputs(ctx, **settings)
    program = pytest_program(ctx, module = "artifact_test", libraries = libraries, roots = roots, settings = settings_file, files = files + [inputs])
    return [program] + test_placement(artifact)

_py_artifact_test = rule(
    implementation = _py_artifact_test_impl,
    attrs = ARTIFACT_TEST_ATTRS | PYTHON_ATTRS | {"_model_loader": sdk_library("//tools/torch_exporter")},
    exec_groups = GPU_EXEC_GROUPS,
    test = True,
)

def py_artifact_test(name, artifact, rtol = None, atol = None, min_cosine = None, **kwargs):
    """Checks an artifact from Python, on the stored cases and on cases computed in this build.

    It runs each of the artifact's CPU levels that the machine can, and enforces the model's `metric`.
    It runs under pytest, and writes JUnit XML with an entry for each case.

    Args:
        name: The target's name.
        artifact: Any artifact target.
        rtol: The relative tolerance: one number, or a dict by output name.
        atol: The absolute tolerance, in the same form.
        min_cosine: The least cosine similarity to the reference, in the same form. An output that has one is judged by it instead of `rtol` and `atol`.
        **kwargs: Common attributes of tests, such as `size` and `tags`.
    """
    _py_artifact_test(name = name, artifact = artifact, runnable = artifact, **(encode_tolerances(rtol, atol, min_cosine) | needing_a_runtime(kwargs)))
