"""The back ends. Each entry holds the arguments of `torch_backend`, which explains them."""

def _backend(package, runtime, mnemonic, suffixes, has_cc_runtime = True, **kwargs):
    cc = dict(cc_runtime = "//runtime/cc:" + runtime, cc_test_runner = "//runtime/cc:{}_test_runner".format(runtime))
    return (cc if has_cc_runtime else {}) | dict(
        library = "//tools/torch_exporter/backends/" + package,
        module = "torch_exporter.backends." + package,
        py_runtime = "//runtime/python:" + runtime,
        compile_mnemonic = mnemonic,
        suffixes = suffixes,
    ) | kwargs

_TRT_FILES = [".engine", ".state.safetensors"]
_TVM_FILES = [".so", ".weights.safetensors"]

BACKENDS = {
    "aoti": _backend("aoti", "aoti", "AotiCompile", [".pt2"], needs_compiler = True),
    "aoti_cuda": _backend("aoti_cuda", "aoti_cuda", "AotiCompile", [".pt2", ".state.safetensors"], needs_compiler = True),
    "executorch": _backend("executorch", "executorch", "ExecutorchCompile", [".pte"], builds_for_aarch64 = True),
    "package": _backend("package", "torch_package", "PackageCompile", [".pt"], has_cc_runtime = False, name_in_manifests = "torch_package", builds_for_aarch64 = True),
    "tensorrt": _backend("tensorrt", "tensorrt", "TrtCompile", _TRT_FILES),
    "tensorrt_classic": _backend("tensorrt", "tensorrt_classic", "TrtCompile", _TRT_FILES, name_in_manifests = "tensorrt"),
    "tvm": _backend("tvm", "tvm", "TvmCompile", _TVM_FILES, needs_compiler = True, builds_for_aarch64 = True),
    "tvm_cuda": _backend("tvm", "tvm_cuda", "TvmCompile", _TVM_FILES, needs_compiler = True, name_in_manifests = "tvm", py_runtime = "//runtime/python:tvm"),
}
