"""Offers the SDK's Python to a consumer's own programs.

rules_python takes a runtime's version from its `python_version` flag, which may name another one.
Stating the version instead needs an attribute that older releases lack.
"""

load(":transitions.bzl", "with_sdk_python")

def _python_toolchain_impl(ctx):
    return ctx.attr.runtime_pair[0][platform_common.ToolchainInfo]

python_toolchain = rule(implementation = _python_toolchain_impl, attrs = {"runtime_pair": attr.label(cfg = with_sdk_python)})
