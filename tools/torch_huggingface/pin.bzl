"""Runs pin.py on the SDK's Python, so that it needs no Python toolchain."""

# buildifier: disable=bzl-visibility
load("//rules/private:python.bzl", "PYTHON_ATTRS", "python_program")

# buildifier: disable=bzl-visibility
load("//rules/private/sdk:transitions.bzl", "with_sdk_python")

def _pin_impl(ctx):
    return python_program(ctx, libraries = ctx.attr.library, arguments = ["-m", "torch_huggingface.pin"])

pin = rule(implementation = _pin_impl, attrs = PYTHON_ATTRS | {"library": attr.label(cfg = with_sdk_python)}, executable = True)
