"""What each action sees decides when it runs again."""

load("@bazel_skylib//lib:unittest.bzl", "analysistest", "asserts")
load("//rules:defs.bzl", "torch_aot_library")

def _compile_test_impl(ctx):
    env = analysistest.begin(ctx)
    (action,) = [each for each in analysistest.target_actions(env) if each.mnemonic == ctx.attr.mnemonic]
    inputs = [file.basename for file in action.inputs.to_list() if file.owner.package == "models"]
    asserts.equals(env, ctx.attr.model_files, sorted(inputs))
    asserts.equals(env, ctx.attr.cpu, action.argv[action.argv.index("--cpu") + 1])
    return analysistest.end(env)

_ATTRS = {"cpu": attr.string(), "mnemonic": attr.string(default = "AotiCompile"), "model_files": attr.string_list()}
_compile_test = analysistest.make(_compile_test_impl, attrs = _ATTRS)
_compile_for_v2_test = analysistest.make(_compile_test_impl, attrs = _ATTRS, config_settings = {str(Label("//rules/settings:cpu")): "x86-64-v2"})

_WITHOUT_WEIGHTS = ["linear.graph.json", "linear.signature.json"]

def actions_test_suite(name):
    """Declares the tests.

    Args:
        name: The name of the suite.
    """
    torch_aot_library(name = "frozen_v4", model = "//models:linear", cpu = "x86-64-v4", freeze = True, tags = ["manual"])
    plain = {"model_files": _WITHOUT_WEIGHTS, "size": "small", "target_under_test": "//models:linear_aoti"}
    _compile_test(name = "defaults_test", cpu = "x86-64-v3", **plain)
    _compile_for_v2_test(name = "cpu_flag_test", cpu = "x86-64-v2", **plain)
    _compile_for_v2_test(
        name = "attributes_win_test",
        cpu = "x86-64-v4",
        model_files = ["linear.captured.safetensors"] + _WITHOUT_WEIGHTS,
        size = "small",
        target_under_test = ":frozen_v4",
    )
    _compile_test(
        name = "tvm_test",
        cpu = "x86-64-v3",
        mnemonic = "TvmCompile",
        model_files = ["softmax.graph.json", "softmax.signature.json", "softmax_tvm.tuning.json"],
        size = "small",
        target_under_test = "//models:softmax_tvm",
    )
    native.test_suite(name = name, tests = ["attributes_win_test", "cpu_flag_test", "defaults_test", "tvm_test"])
