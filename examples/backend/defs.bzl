"""The rule `exported_program`, which writes `<name>.zip` and `<name>.manifest.json`."""

load("@rules_torch_export//rules:backend.bzl", "ARTIFACT_ATTRS", "build_artifact", "debug_target")

_TOOLCHAIN_TYPE = Label(":exported_type")

def _impl(ctx):
    return build_artifact(ctx, toolchain_type = _TOOLCHAIN_TYPE, compile_inputs = ["weights"])

_exported_program = rule(implementation = _impl, attrs = ARTIFACT_ATTRS, toolchains = [_TOOLCHAIN_TYPE])

def exported_program(name, model, **kwargs):
    _exported_program(name = name, model = model, **kwargs)
    debug_target(name, "exported_program", kwargs, bzl = "@example_backend//:defs.bzl")
