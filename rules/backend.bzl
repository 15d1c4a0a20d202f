"""What a back end in another workspace is made from. CONTRIBUTING.md has an example."""

load("//rules/private/artifact:build_artifact.bzl", _ARTIFACT_ATTRS = "ARTIFACT_ATTRS", _build_artifact = "build_artifact")
load("//rules/private/artifact:debug_target.bzl", _debug_target = "debug_target")
load("//rules/private/backends:torch_backend.bzl", _torch_backend = "torch_backend")

ARTIFACT_ATTRS = _ARTIFACT_ATTRS
build_artifact = _build_artifact
debug_target = _debug_target
torch_backend = _torch_backend
