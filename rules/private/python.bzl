"""Starts the SDK's Python, in actions and in tests. A consumer's Python toolchain plays no part."""

load("@bazel_skylib//lib:shell.bzl", "shell")
load("@rules_python//python:py_info.bzl", "PyInfo")
load(":attributes.bzl", "X86_RUNTIME")
load(":script.bzl", "in_runfiles", "runfiles_path", "runfiles_script")

PYTHON_ATTRS = X86_RUNTIME | {
    "_python_files": attr.label(default = "@torch_sdk_python//:files"),
}

# A variable with folders to import from before all others. Its value ends with a colon.
FIRST_ON_PATH = "TORCH_EXPORT_FIRST_ON_PATH"

_ENV = {
    "LC_ALL": "C",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONNOUSERSITE": "1",
    # The working directory is the user's repository, whose packages must not hide ours.
    "PYTHONSAFEPATH": "1",
    "PYTHONUTF8": "1",
}

# On a remote worker, Bazel 7 puts a source folder in the execution root, and not among the runfiles.
_FIND_SDK = """\
sdk="$runfiles"
[ -d {} ] || sdk="${{runfiles%/bazel-out/*}}/external"\
"""

def is_in_sdk(root):
    """Returns whether a path from the root of the runfiles is one of the SDK's folders."""
    return root.endswith("/root") and "torch_sdk_" in root

def in_sdk(root):
    """Returns a shell word for one of the SDK's folders, for use in `python_program`."""
    return '"$sdk"/' + shell.quote(root)

def library_files(target):
    """Returns a py_library's code and data, and those of its deps."""
    return depset(transitive = [target[PyInfo].transitive_sources, target[DefaultInfo].default_runfiles.files])

def import_roots(libraries):
    """Returns the libraries' import roots, as paths from the root of the runfiles."""
    return depset(transitive = [library[PyInfo].imports for library in libraries]).to_list()

def python_program(ctx, *, libraries, arguments, env = {}, files = [], more_roots = [], runfiles = None):
    """Makes the rule's executable, which runs the SDK's Python.

    Args:
        ctx: The context of a rule with PYTHON_ATTRS.
        libraries: The py_library targets that it can import.
        arguments: The interpreter's arguments: strings, and Files among the runfiles.
        env: More environment variables, as shell words.
        files: A list of depsets of more runfiles.
        more_roots: More import roots, among `files`.
        runfiles: Another program's runfiles, which may hold symlinks.

    Returns:
        The rule's DefaultInfo.
    """
    roots = [in_sdk(root) if is_in_sdk(root) else in_runfiles(ctx, root) for root in depset(import_roots(libraries) + more_roots).to_list()]
    variables = _ENV | env | {"PYTHONPATH": '"${%s:-}"' % FIRST_ON_PATH + ":".join(roots)}
    (python,) = [runfiles_path(ctx, file) for file in ctx.files._python_files if file.basename == "root"]
    lines = [_FIND_SDK.format(in_runfiles(ctx, python)), "unset PYTHONHOME"] + ["export {}={}".format(name, value) for name, value in variables.items()]
    words = [in_runfiles(ctx, word) if type(word) == "File" else shell.quote(word) for word in arguments]
    lines.append('exec {}/bin/python3 {} "$@"'.format(in_sdk(python), " ".join(words)))
    needed = files + [ctx.attr._python_files[DefaultInfo].files] + [library_files(library) for library in libraries]
    return runfiles_script(ctx, lines, ctx.runfiles(transitive_files = depset(transitive = needed)).merge_all([runfiles] if runfiles else []))
