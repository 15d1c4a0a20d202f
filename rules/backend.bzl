"""Rules and functions for defining a back end in another workspace. examples/backend uses them."""

load("//rules/private/artifact:build_artifact.bzl", _ARTIFACT_ATTRS = "ARTIFACT_ATTRS", _artifact_attributes = "artifact_attributes", _build_artifact = "build_artifact")
load("//rules/private/artifact:debug_target.bzl", _debug_target = "debug_target")
load("//rules/private/artifact:hardware.bzl", _CPU_ATTRS = "CPU_ATTRS", _target_cpu = "target_cpu")
load("//rules/private/artifact:run_target.bzl", _run_target = "run_target")
load("//rules/private/backends:torch_backend.bzl", _torch_backend = "torch_backend")

ARTIFACT_ATTRS = _ARTIFACT_ATTRS
CPU_ATTRS = _CPU_ATTRS
artifact_attributes = _artifact_attributes
build_artifact = _build_artifact
debug_target = _debug_target
run_target = _run_target
target_cpu = _target_cpu
torch_backend = _torch_backend
