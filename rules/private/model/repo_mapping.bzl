"""Gets a model the repository mapping by which the runfiles library finds `repo/file`.

Bazel writes one only for an executable, so this is an executable with the model's runfiles.
"""

load("//rules/private/sdk:transitions.bzl", "with_sdk_python")

def _repo_mapping_impl(ctx):
    stub = ctx.actions.declare_file(ctx.label.name + ".sh")
    ctx.actions.write(stub, "", is_executable = True)
    runfiles = ctx.runfiles(ctx.files.data).merge_all([each[DefaultInfo].default_runfiles for each in ctx.attr.data + ctx.attr.deps])
    return DefaultInfo(executable = stub, runfiles = runfiles)

repo_mapping = rule(
    implementation = _repo_mapping_impl,
    attrs = {"data": attr.label_list(allow_files = True, cfg = with_sdk_python), "deps": attr.label_list(cfg = with_sdk_python)},
    executable = True,
)
