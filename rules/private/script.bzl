"""The shell scripts that tools, tests and `bazel run` targets start from."""

load("@bazel_skylib//lib:paths.bzl", "paths")
load("@bazel_skylib//lib:shell.bzl", "shell")

_START = """\
#!/bin/sh
set -eu
case "$0" in /*) runfiles="$0.runfiles" ;; *) runfiles="$PWD/$0.runfiles" ;; esac
[ -d "$runfiles" ] || runfiles="${RUNFILES_DIR:?$0 cannot find its runfiles}"\
"""

def runfiles_path(ctx, file):
    """Returns the file's path from the root of the runfiles."""
    return paths.normalize(paths.join(ctx.workspace_name, file.short_path))

def in_runfiles(ctx, file_or_path):
    """Returns a shell word for a file, or for a path from the root of the runfiles."""
    return '"$runfiles"/' + shell.quote(file_or_path if type(file_or_path) == "string" else runfiles_path(ctx, file_or_path))

def runfiles_script(ctx, lines, runfiles):
    """Makes the rule's executable.

    Args:
        ctx: The rule's context.
        lines: Shell commands, which name files with `in_runfiles`.
        runfiles: The runfiles that the commands need.

    Returns:
        The rule's DefaultInfo.
    """
    script = ctx.actions.declare_file(ctx.label.name + ".sh")
    ctx.actions.write(script, "\n".join([_START] + lines + [""]), is_executable = True)
    return DefaultInfo(executable = script, runfiles = runfiles)

def failing_script(ctx, message):
    """Makes an executable that says why it cannot do its job. Building it still succeeds."""
    return runfiles_script(ctx, ["echo {} >&2".format(shell.quote(message)), "exit 1"], ctx.runfiles())
