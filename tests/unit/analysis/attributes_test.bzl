"""A wrong attribute fails in analysis, by name."""

load("@bazel_skylib//lib:unittest.bzl", "analysistest", "asserts")
load("//rules:defs.bzl", "artifact_bundle", "artifact_report", "cc_artifact_library", "cc_artifact_test", "executorch_program", "huggingface_model", "py_artifact_library", "py_artifact_test", "torch_aot_library", "torch_model", "torch_package", "torchscript_module", "trt_engine", "tvm_module")

_MODEL = {"factory": "make_model", "srcs": ["//models:linear.py"]}
_ARTIFACT = {"model": "//models:linear"}
_USER = {"artifact": "//models:linear_aoti"}

_CASES = {
    "bundle_folder": (artifact_bundle, {"artifacts": ["//models:linear_aoti"], "package_dir": "a/../.."}, "must stay within the tar"),
    "bundle_of_script": (artifact_bundle, {"binary": "//models:linear_tvm.run"}, "`binary` must be a cc_binary or a py_binary"),
    "cc_library_of_package": (cc_artifact_library, {"artifact": "//models:linear_package"}, "has no C++ loader. Use py_artifact_library"),
    "cc_test_of_package": (cc_artifact_test, {"artifact": "//models:linear_package"}, "has no C++ loader. Test it with py_artifact_test"),
    "cpp_class": (cc_artifact_library, _USER | {"cpp_class": "a b"}, "`cpp_class` must be the name of a class"),
    "cpu": (torch_aot_library, _ARTIFACT | {"cpu": "native"}, "`cpu` must be one of"),
    "cpu_list": (torch_aot_library, _ARTIFACT | {"cpu": ["x86-64-v3", "avx512"]}, 'got "avx512"'),
    "cuda_archs": (trt_engine, _ARTIFACT | {"cuda_archs": ["sm_86"]}, "`cuda_archs` must list compute capabilities"),
    "cuda_archs_on_cpu": (torch_aot_library, _ARTIFACT | {"cuda_archs": [86]}, '`cuda_archs` needs `device = "cuda"`'),
    "tf32_on_tvm": (tvm_module, _ARTIFACT | {"device": "cuda", "precision": "tf32"}, "is for trt_engine"),
    "cuda_tuning": (tvm_module, _ARTIFACT | {"device": "cuda", "tuning_log": "log.json"}, "Tuning is for the CPU"),
    "device": (tvm_module, _ARTIFACT | {"device": "cuda:0"}, '`device` must be "cpu" or "cuda"'),
    "dims_falling": (torch_model, _MODEL | {"dims": {"batch": (8, 1)}}, '`dims`: "batch" must be'),
    "dims_float": (torch_model, _MODEL | {"dims": {"batch": (1, 2.5)}}, '`dims`: "batch" must be'),
    "dims_list": (torch_model, _MODEL | {"dims": [1, 8]}, "`dims` must be a dict"),
    "dims_name": (torch_model, _MODEL | {"dims": {"batch size": 2}}, "usable as a Python parameter"),
    "dims_unknown": (torch_aot_library, _ARTIFACT | {"dims": {"seq": 2}}, 'the model has no dim "seq"'),
    "dims_wider": (torch_aot_library, _ARTIFACT | {"dims": {"batch": (1, 2048)}}, "can only narrow"),
    "extern": (torch_package, _ARTIFACT | {"extern": ["numpy"]}, "`extern` needs `preserve_structure = True`"),
    "factory": (torch_model, _MODEL | {"factory": "make_model()"}, "`factory` must hold the plain name"),
    "factory_args": (torch_model, _MODEL | {"factory_args": [6]}, "`factory_args` must be a dict"),
    "files": (huggingface_model, {"files": ["//models:linear.py"]}, "`files` lacks config.json"),
    "inputs": (torch_model, _MODEL | {"inputs": {"a": "f"}, "methods": ["b"]}, "`inputs` has the keys"),
    "keep_float": (tvm_module, _ARTIFACT | {"keep_float": ["0"]}, "`keep_float` needs `quantize`"),
    "max_drop": (torch_model, _MODEL | {"max_drop": 0.1}, "needs `metric`"),
    "library-name": (py_artifact_library, _USER, "`name` must be usable as the name of a Python module"),
    "main": (torch_model, _MODEL | {"srcs": ["//models:linear.py", "//models/pretrained:resnet18.py"]}, "`main` must say"),
    "min_cosine": (cc_artifact_test, _USER | {"min_cosine": {"output": 2}}, "`min_cosine` must be a number from 0 to 1"),
    "mode": (torchscript_module, _MODEL | {"artifacts": {}, "mode": "export"}, '`mode` must be "script" or "trace"'),
    "module_as_model": (tvm_module, {"model": "//models:linear_traced"}, "cannot be compiled again"),
    "options": (torch_aot_library, _ARTIFACT | {"options": ["fast"]}, "`options` must be a dict"),
    "precision": (torch_aot_library, _ARTIFACT | {"precision": "fp16"}, '`precision` must be "bfloat16", "float16", "tf32" or None'),
    "precision_and_quantize": (tvm_module, _ARTIFACT | {"precision": "float16", "quantize": "int8"}, "not both"),
    "quantize_unknown": (tvm_module, _ARTIFACT | {"quantize": "int2"}, '`quantize` must be "int8", "int4" or None'),
    "quantize_portable": (executorch_program, _ARTIFACT | {"quantize": "int8", "xnnpack": False}, "`quantize` needs `xnnpack`"),
    "references": (torch_model, _MODEL | {"references": "../linear.safetensors"}, "`references` must name"),
    "report_models": (artifact_report, {"artifacts": ["//models:linear_tvm", "//models:decoder_tvm"]}, "`artifacts` must be of one model"),
    "report_sizes": (artifact_report, {"artifacts": ["//models:linear_tvm"], "sizes": {"batch": [1, 8]}}, "`sizes` must be a list such as"),
    "rtol": (py_artifact_test, _USER | {"rtol": "1e-3"}, "`rtol` must be a number"),
    "seed": (torch_model, _MODEL | {"seed": "0"}, "`seed` must be an integer"),
    "tensorrt": (trt_engine, _ARTIFACT | {"tensorrt": "10"}, '`tensorrt` must be "rtx" or "classic"'),
    "tuning_log": (tvm_module, _ARTIFACT | {"tuning_log": "//other:log.json"}, "`tuning_log` must name a .json file in this package"),
    "tvm_cpu": (tvm_module, _ARTIFACT | {"cpu": "skylak"}, "skylak"),
}

def _failure_test_impl(ctx):
    env = analysistest.begin(ctx)
    asserts.expect_failure(env, ctx.attr.message)
    return analysistest.end(env)

_failure_test = analysistest.make(_failure_test_impl, expect_failure = True, attrs = {"message": attr.string()})

def attributes_test_suite(name):
    """Declares a wrong target and its test for each case.

    Args:
        name: The name of the suite.
    """
    for case, (macro, attributes, message) in _CASES.items():
        macro(name = "wrong_" + case, tags = ["manual"], **attributes)
        _failure_test(name = case + "_test", target_under_test = "wrong_" + case, message = message, size = "small", tags = ["quick"])
    native.test_suite(name = name, tests = [case + "_test" for case in _CASES])
