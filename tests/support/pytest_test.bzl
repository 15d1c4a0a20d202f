"""Runs this repository's own pytest files."""

load("@rules_python//python:py_test.bzl", "py_test")

def pytest_test(name, srcs, deps = [], **kwargs):
    py_test(
        name = name,
        srcs = srcs + ["//tools/torch_checks:__main__.py"],
        main = "//tools/torch_checks:__main__.py",
        args = ["$(rootpath {})".format(file) for file in srcs],
        deps = deps + ["@torch_sdk//:pytest"],
        **kwargs
    )
