"""Tests artifacts from both languages."""

load("//rules:defs.bzl", "cc_artifact_test", "py_artifact_test")

# buildifier: disable=unnamed-macro
def artifact_tests(artifacts):
    for artifact in artifacts:
        py_artifact_test(name = artifact + "_py_test", artifact = artifact)
        cc_artifact_test(name = artifact + "_cc_test", artifact = artifact)
