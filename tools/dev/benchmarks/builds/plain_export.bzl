"""Starts the plain script as cheaply as our own exporters, so that only their work differs."""

# buildifier: disable=bzl-visibility
load("//rules/private:exporter.bzl", "compiler_env")

# buildifier: disable=bzl-visibility
load("//rules/private:python.bzl", "PYTHON_ATTRS", "python_program")

# buildifier: disable=bzl-visibility
load("//rules/private/sdk:transitions.bzl", "with_sdk_python")

def _plain_export_impl(ctx):
    return python_program(
        ctx,
        libraries = ctx.attr.deps,
        arguments = [ctx.file.src],
        # Each run starts with empty caches, as it would in any sandbox.
        env = compiler_env(ctx, ctx.files._compiler) | {"TMPDIR": '"$(mktemp -d -p "$PWD")"'},
        files = [depset(ctx.files._compiler + [ctx.file.src])],
    )

plain_export = rule(
    implementation = _plain_export_impl,
    attrs = PYTHON_ATTRS | {
        "deps": attr.label_list(cfg = with_sdk_python),
        "src": attr.label(allow_single_file = True),
        "_compiler": attr.label(default = "@torch_sdk_compiler//:folder"),
    },
    executable = True,
)
