"""A placeholder for a part of the SDK whose lock only a consumer can give. Using it is an error."""

_BUILD = """\
load("@rules_torch_export//rules/private/sdk:missing.bzl", "missing_target")

[missing_target(name = name, message = {message}, visibility = ["//visibility:public"]) for name in ["libcudart", "libexecutorch", "libtorch_cuda", "libtorchtrt", "runtime", "wheels"]]
"""

def _missing_target_impl(ctx):
    fail(ctx.attr.message)

missing_target = rule(implementation = _missing_target_impl, attrs = {"message": attr.string()})

def write_missing(rctx, message):
    """Writes a BUILD file whose targets fail. The fetch itself succeeds, so that `bazel query` works."""
    rctx.file("BUILD.bazel", _BUILD.format(message = repr(message)))

def _missing_part_impl(rctx):
    write_missing(rctx, rctx.attr.message)

missing_part = repository_rule(implementation = _missing_part_impl, attrs = {"message": attr.string()})
