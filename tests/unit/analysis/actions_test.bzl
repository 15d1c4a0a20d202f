"""What each action sees decides when it runs again."""

load("@bazel_skylib//lib:unittest.bzl", "analysistest", "asserts")
load("//rules:defs.bzl", "torch_aot_library", "tvm_module")

def _compile_test_impl(ctx):
    env = analysistest.begin(ctx)
    actions = [each for each in analysistest.target_actions(env) if each.mnemonic == ctx.attr.mnemonic]
    for action in actions:
        inputs = [file.basename for file in action.inputs.to_list() if file.owner.package == "models"]
        asserts.equals(env, ctx.attr.model_files, sorted(inputs))
    asserts.equals(env, ctx.attr.cpus, [each.argv[each.argv.index("--cpu") + 1] for each in actions])
    return analysistest.end(env)

_ATTRS = {"cpus": attr.string_list(), "mnemonic": attr.string(default = "AotiCompile"), "model_files": attr.string_list()}
_compile_test = analysistest.make(_compile_test_impl, attrs = _ATTRS)
_compile_for_v2_test = analysistest.make(_compile_test_impl, attrs = _ATTRS, config_settings = {str(Label("//rules/settings:cpu")): "x86-64-v2"})

def _tool_test_impl(ctx):
    env = analysistest.begin(ctx)
    paths = [file.short_path for file in analysistest.target_under_test(env)[DefaultInfo].default_runfiles.files.to_list()]
    asserts.equals(env, [], [part for part in ctx.attr.present if not any([part in path for path in paths])])
    asserts.equals(env, [], [path for path in paths for part in ctx.attr.absent if part in path])
    return analysistest.end(env)

_tool_test = analysistest.make(_tool_test_impl, attrs = {"absent": attr.string_list(), "present": attr.string_list()})

# For each exporter program: parts of the paths that it holds, and of those that it must not.
_TOOLS = {
    "//rules/private/backends:aoti_exporter": (["backends/aoti/"], ["packaging/", "debugging/", "backends/tvm", "torch_kernels/"]),
    "//rules/private/backends:tvm_exporter": (["torch_kernels/"], ["packaging/", "debugging/", "backends/aoti"]),
    "//rules/private:bundle_exporter": (["packaging/bundle.py"], ["torch_sdk_wheels", "torch_artifacts/"]),
    "//rules/private:interface_exporter": (["cc_header.py"], ["capture/"]),
    "//rules/private:model_exporter": (["capture/"], ["packaging/", "torch_exporter/backends/", "torch_sdk_compiler"]),
    "//rules/private:torchscript_exporter": (["packaging/torchscript/"], ["cc_header.py"]),
}

def _built_once_test_impl(ctx):
    env = analysistest.begin(ctx)
    validations = analysistest.target_under_test(env)[OutputGroupInfo]._validation.to_list()
    asserts.equals(env, ["linear_aoti.validated"], [file.basename for file in validations])
    return analysistest.end(env)

_built_once_test = analysistest.make(_built_once_test_impl)

_QUICK = {"size": "small", "tags": ["quick"]}
_WITHOUT_WEIGHTS = ["linear.graph.json", "linear.signature.json"]

def actions_test_suite(name):
    """Declares the tests.

    Args:
        name: The name of the suite.
    """
    torch_aot_library(name = "frozen_v4", model = "//models:linear", cpu = "x86-64-v4", freeze = True, tags = ["manual"])
    plain = _QUICK | {"model_files": _WITHOUT_WEIGHTS, "target_under_test": "//models:linear_aoti"}
    _compile_test(name = "defaults_test", cpus = ["x86-64-v3", "x86-64-v4"], **plain)
    _compile_for_v2_test(name = "cpu_flag_test", cpus = ["x86-64-v2"], **plain)
    _compile_for_v2_test(
        name = "attributes_win_test",
        cpus = ["x86-64-v4"],
        model_files = ["linear.captured.safetensors"] + _WITHOUT_WEIGHTS,
        target_under_test = ":frozen_v4",
        **_QUICK
    )
    _compile_test(
        name = "tvm_test",
        cpus = ["x86-64-v3", "x86-64-v4"],
        mnemonic = "TvmCompile",
        model_files = ["softmax.graph.json", "softmax.signature.json", "softmax_tvm.tuning.json"],
        target_under_test = "//models:softmax_tvm",
        **_QUICK
    )
    tvm_module(name = "int8", model = "//models:linear", quantize = "int8", tags = ["manual"])
    tvm_module(name = "listed", model = "//models:linear", cpu = ["x86-64-v3", "x86-64", "x86-64-v3"], tags = ["manual"])
    for target, cpus in {"int8": ["x86-64-v3", "x86-64-v4-vnni"], "listed": ["x86-64", "x86-64-v3"]}.items():
        _compile_test(name = target + "_test", cpus = cpus, mnemonic = "TvmCompile", **(plain | {"target_under_test": target}))
    _built_once_test(name = "built_once_test", target_under_test = "//models:linear_cc", **_QUICK)
    tests = ["attributes_win_test", "built_once_test", "cpu_flag_test", "defaults_test", "int8_test", "listed_test", "tvm_test"]
    for label, (present, absent) in _TOOLS.items():
        tests.append(label.partition(":")[2] + "_test")
        _tool_test(name = tests[-1], target_under_test = label, present = present, absent = absent, **_QUICK)
    native.test_suite(name = name, tests = tests)
