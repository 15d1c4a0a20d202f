"""Rules that compile PyTorch models into deployment artifacts, and test them."""

load("//rules/private/artifact:artifact_report.bzl", _artifact_report = "artifact_report")
load("//rules/private/artifact:cc_artifact_test.bzl", _cc_artifact_test = "cc_artifact_test")
load("//rules/private/artifact:py_artifact_test.bzl", _py_artifact_test = "py_artifact_test")
load("//rules/private/backends:executorch_program.bzl", _executorch_program = "executorch_program")
load("//rules/private/backends:torch_aot_library.bzl", _torch_aot_library = "torch_aot_library")
load("//rules/private/backends:torch_package.bzl", _torch_package = "torch_package")
load("//rules/private/backends:trt_engine.bzl", _trt_engine = "trt_engine")
load("//rules/private/backends:tvm_module.bzl", _tvm_module = "tvm_module")
load("//rules/private/deploy:artifact_bundle.bzl", _artifact_bundle = "artifact_bundle")
load("//rules/private/deploy:cc_artifact_library.bzl", _cc_artifact_library = "cc_artifact_library")
load("//rules/private/deploy:py_artifact_library.bzl", _py_artifact_library = "py_artifact_library")
load("//rules/private/deploy:torchscript_module.bzl", _torchscript_module = "torchscript_module")
load("//rules/private/deploy:triton_repository.bzl", _triton_repository = "triton_repository")
load("//rules/private/deploy:triton_test.bzl", _triton_test = "triton_test")
load("//rules/private/model:huggingface_model.bzl", _huggingface_model = "huggingface_model")
load("//rules/private/model:torch_model.bzl", _torch_model = "torch_model")

artifact_bundle = _artifact_bundle
artifact_report = _artifact_report
cc_artifact_library = _cc_artifact_library
cc_artifact_test = _cc_artifact_test
executorch_program = _executorch_program
huggingface_model = _huggingface_model
py_artifact_library = _py_artifact_library
py_artifact_test = _py_artifact_test
torch_aot_library = _torch_aot_library
torch_model = _torch_model
torch_package = _torch_package
torchscript_module = _torchscript_module
triton_repository = _triton_repository
triton_test = _triton_test
trt_engine = _trt_engine
tvm_module = _tvm_module
