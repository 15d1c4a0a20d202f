"""The table of the back ends that come with these rules."""

load(":torch_backend.bzl", "torch_backend")

def _backend(name, mnemonic, suffixes, package = None, library = None, runtime = None, has_cc_runtime = True, **kwargs):
    """Calls torch_backend. By default, the exporter's package and the runtimes have the back end's name."""
    cc_runtime = "//runtime/cc:" + name
    torch_backend(
        name = name,
        library = "//tools/torch_exporter/backends/" + (library or package or name),
        module = "torch_exporter.backends." + (package or name),
        py_runtime = "//runtime/python:" + (runtime or name),
        cc_runtime = cc_runtime if has_cc_runtime else None,
        cc_test_runner = cc_runtime + "_test_runner" if has_cc_runtime else None,
        compile_mnemonic = mnemonic,
        suffixes = suffixes,
        **kwargs
    )

# buildifier: disable=unnamed-macro
def builtin_backends():
    """Declares each back end."""
    trt_files, tvm_files = [".engine", ".state.safetensors"], [".so", ".weights.safetensors"]
    _backend("aoti", "AotiCompile", [".pt2"], needs_compiler = True)
    _backend("aoti_cuda", "AotiCompile", [".pt2", ".state.safetensors"], needs_compiler = True)
    _backend("executorch", "ExecutorchCompile", [".pte"], builds_for_aarch64 = True)
    _backend("package", "PackageCompile", [".pt"], runtime = "torch_package", name_in_manifests = "torch_package", has_cc_runtime = False, builds_for_aarch64 = True)
    _backend("tensorrt", "TrtCompile", trt_files)
    _backend("tensorrt_classic", "TrtCompile", trt_files, package = "tensorrt", name_in_manifests = "tensorrt")
    _backend("tvm", "TvmCompile", tvm_files, needs_compiler = True, builds_for_aarch64 = True)
    _backend("tvm_cuda", "TvmCompile", tvm_files, package = "tvm", library = "tvm:tvm_cuda", name_in_manifests = "tvm", needs_compiler = True)
