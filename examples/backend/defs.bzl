"""The rule `exported_program`, which writes `<name>.zip` and `<name>.manifest.json`."""

load("@rules_torch_export//rules:backend.bzl", "ARTIFACT_ATTRS", "artifact_attributes", "build_artifact", "debug_target", "run_target")

_TOOLCHAIN_TYPE = Label(":exported_type")

def _impl(ctx):
    return build_artifact(ctx, toolchain_type = _TOOLCHAIN_TYPE, compile_inputs = ["weights"])

_exported_program = rule(implementation = _impl, attrs = ARTIFACT_ATTRS, toolchains = [_TOOLCHAIN_TYPE])

def exported_program(name, model, dims = {}, methods = [], options = {}, validate = True, **kwargs):
    _exported_program(name = name, **(artifact_attributes(model, dims, methods, options, validate) | kwargs))
    debug_target(name, "exported_program", kwargs, bzl = "@example_backend//:defs.bzl")
    run_target(name, kwargs)
