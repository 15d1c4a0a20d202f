"""A repository that holds one locked part of the SDK, in its `root` folder.

Actions take that folder as a single input, since staging tens of thousands of files costs seconds
each time. Bazel 7 does not look inside such a folder, so the file `identity`, which changes with the
lock, always travels with it.
"""

load(":missing.bzl", "write_missing")
load(":own_lock.bzl", "parse_lock", "requirements_for")
load(":python_versions.bzl", "PYTHON_VERSIONS")

def _sdk_part_impl(rctx):
    label, lock = rctx.attr.lock, rctx.path(rctx.attr.lock)
    if rctx.attr.own_lock:
        own, ours = [parse_lock(rctx.read(each)) for each in (rctx.attr.own_lock, Label("//tools:locks/wheels/torch.lock"))]
        share = requirements_for(lock.basename.removesuffix(".lock"), own, ours)
        if share.problem:
            write_missing(rctx, share.problem)
            return
        if share.requirements:
            rctx.file("own.lock", share.requirements, executable = False)
            label, lock = rctx.attr.own_lock, rctx.path("own.lock")

    python = rctx.which("python3")
    if not python:
        fail("rules_torch_export installs its SDK with the host's python3 and pip, but PATH has no python3.")

    entry_point = rctx.path(Label("//tools:provision.py"))
    for name in ["conda.py", "cuda_placeholders.py", "cuda_runtime_functions.txt", "elf.py", "sdk.py"]:
        rctx.watch(entry_point.dirname.get_child("torch_provision", name))
    for name in ["compiler", "python_" + rctx.attr.python_version]:
        rctx.watch(Label("//tools:locks/conda/{}.lock".format(name)))
    rctx.watch(rctx.attr.lock)
    rctx.template("BUILD.bazel", rctx.attr.build_file, executable = False)

    rctx.report_progress("Installing " + label.name)
    result = rctx.execute(
        [python, "-I", "-B", entry_point, "sdk", rctx.attr.kind, lock, "root", "--python", rctx.attr.python_version],
        timeout = 4 * 3600,
        quiet = False,  # A first download takes minutes, and says how far it is.
    )
    if result.return_code:
        fail("Could not install {}:\n{}".format(label, result.stderr))

sdk_part = repository_rule(
    implementation = _sdk_part_impl,
    attrs = {
        "build_file": attr.label(mandatory = True),
        "kind": attr.string(mandatory = True, values = ["native", "python", "wheels"]),
        "lock": attr.label(mandatory = True),
        "own_lock": attr.label(doc = "The consumer's lock of wheels, whose share of the group takes the place of `lock`."),
        "python_version": attr.string(default = PYTHON_VERSIONS[0]),
    },
)
