"""The rule of the faulty back end."""

load("@rules_torch_export//rules:backend.bzl", "ARTIFACT_ATTRS", "build_artifact", "debug_target")

_TOOLCHAIN_TYPE = Label(":faulty_type")

def _impl(ctx):
    return build_artifact(ctx, toolchain_type = _TOOLCHAIN_TYPE, compile_inputs = ["weights"])

_faulty_program = rule(implementation = _impl, attrs = ARTIFACT_ATTRS, toolchains = [_TOOLCHAIN_TYPE])

def faulty_program(name, model, **kwargs):
    _faulty_program(name = name, model = model, **kwargs)
    debug_target(name, "faulty_program", kwargs, bzl = "//faulty:defs.bzl")
