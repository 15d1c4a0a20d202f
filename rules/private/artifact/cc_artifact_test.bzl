"""The rule `cc_artifact_test`, which checks an artifact from C++."""

load("//rules:providers.bzl", "TorchArtifactInfo")
load("//rules/private:attributes.bzl", "needing_a_runtime")
load("//rules/private:script.bzl", "in_runfiles", "runfiles_script")
load(":gpu.bzl", "GPU_EXEC_GROUPS", "test_placement")
load(":test_settings.bzl", "ARTIFACT_TEST_ATTRS", "artifact_test_inputs", "encode_tolerances")

def _cc_artifact_test_impl(ctx):
    artifact = ctx.attr.artifact[TorchArtifactInfo]
    if not artifact.cc_test_runner:
        fail(("`artifact`: the format of {} has no C++ loader. Test it with py_artifact_test, or " +
              "build the model for C++ with tvm_module, torch_aot_library or executorch_program.").format(artifact.backend))
    runner = artifact.cc_test_runner[DefaultInfo]
    settings, files = artifact_test_inputs(ctx)
    command = "exec {} {}".format(in_runfiles(ctx, runner.files_to_run.executable), in_runfiles(ctx, settings))
    runfiles = ctx.runfiles(transitive_files = files).merge(runner.default_runfiles)
    return [runfiles_script(ctx, [command], runfiles)] + test_placement(artifact)

_cc_artifact_test = rule(
    implementation = _cc_artifact_test_impl,
    attrs = ARTIFACT_TEST_ATTRS,
    exec_groups = GPU_EXEC_GROUPS,
    test = True,
)

def cc_artifact_test(name, artifact, rtol = None, atol = None, min_cosine = None, **kwargs):
    """Checks an artifact from C++, on the same cases and by the same rules as `py_artifact_test`.

    One runner serves all of a back end's artifacts, so a new model compiles no test code. It does not
    check the model's `metric`, which is Python code.

    Args:
        name: The target's name.
        artifact: Any artifact target with a C++ loader.
        rtol: As for `py_artifact_test`.
        atol: As for `py_artifact_test`.
        min_cosine: As for `py_artifact_test`.
        **kwargs: Common attributes of tests, such as `size` and `tags`.
    """
    _cc_artifact_test(name = name, artifact = artifact, runnable = artifact, **(encode_tolerances(rtol, atol, min_cosine) | needing_a_runtime(kwargs)))
