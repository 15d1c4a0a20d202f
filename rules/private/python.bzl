"""Starts the SDK's Python, in actions and in tests. A consumer's Python toolchain plays no part."""

load("@bazel_skylib//lib:shell.bzl", "shell")
load("@rules_python//python:py_info.bzl", "PyInfo")
load(":attributes.bzl", "X86_RUNTIME")
load(":script.bzl", "in_runfiles", "runfiles_script")

PYTHON_ATTRS = X86_RUNTIME | {
    "_python": attr.label(default = "@torch_sdk_python//:python3", allow_single_file = True),
    "_python_files": attr.label(default = "@torch_sdk_python//:files"),
}

_ENV = {
    "LC_ALL": "C",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONNOUSERSITE": "1",
    # The working directory is the user's repository, whose packages must not hide ours.
    "PYTHONSAFEPATH": "1",
    "PYTHONUTF8": "1",
}

def library_files(target):
    """A py_library's code and data, and those of its deps."""
    return depset(transitive = [target[PyInfo].transitive_sources, target[DefaultInfo].default_runfiles.files])

def import_roots(libraries):
    """From the root of the runfiles."""
    return depset(transitive = [library[PyInfo].imports for library in libraries]).to_list()

def python_program(ctx, *, libraries, arguments, env = {}, files = []):
    """Makes the rule's executable, which runs the SDK's Python.

    Args:
        ctx: The context of a rule with PYTHON_ATTRS.
        libraries: The py_library targets that it can import.
        arguments: The interpreter's arguments: strings, and Files among the runfiles.
        env: More environment variables, as shell words.
        files: A list of depsets of more runfiles.

    Returns:
        The rule's DefaultInfo.
    """
    variables = _ENV | env | {"PYTHONPATH": ":".join([in_runfiles(ctx, root) for root in import_roots(libraries)])}
    lines = ["unset PYTHONHOME"] + ["export {}={}".format(name, value) for name, value in variables.items()]
    words = [in_runfiles(ctx, word) if type(word) == "File" else shell.quote(word) for word in arguments]
    lines.append('exec {} {} "$@"'.format(in_runfiles(ctx, ctx.file._python), " ".join(words)))
    needed = files + [ctx.attr._python_files[DefaultInfo].files] + [library_files(library) for library in libraries]
    return runfiles_script(ctx, lines, ctx.runfiles(transitive_files = depset(transitive = needed)))
