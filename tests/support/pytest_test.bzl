"""Runs this repository's pytest files on the SDK's Python, so that they need no Python toolchain."""

load("@bazel_skylib//lib:shell.bzl", "shell")
load("@rules_python//python:py_library.bzl", "py_library")

# buildifier: disable=bzl-visibility
load("//rules/private:exporter.bzl", "compiler_env")

# buildifier: disable=bzl-visibility
load("//rules/private:python.bzl", "PYTHON_ATTRS", "python_program")

# buildifier: disable=bzl-visibility
load("//rules/private/sdk:transitions.bzl", "with_sdk_python")

def _program_impl(ctx):
    libraries, files, env = list(ctx.attr.library), ctx.files.compiler, dict(ctx.attr.variables)
    if ctx.attr.backend:
        backend = ctx.attr.backend[platform_common.ToolchainInfo]
        libraries += [backend.library, backend.py_runtime]
        files = files + backend.compiler
        env |= {"BACKEND_MODULE": backend.module, "BACKEND_SUFFIXES": " ".join(backend.suffixes)}
        if backend.cc_test_runner:
            runner = backend.cc_test_runner[DefaultInfo]
            env["BACKEND_CC_RUNNER"] = runner.files_to_run.executable.short_path
            files += runner.default_runfiles.files.to_list()
    program = python_program(
        ctx,
        libraries = libraries,
        arguments = ctx.attr.arguments + ctx.files.srcs,
        env = {name: shell.quote(value) for name, value in env.items()} | compiler_env(ctx, files),
        files = [depset(files)],
        more_roots = [ctx.workspace_name],
        runfiles = ctx.attr.library[0][DefaultInfo].default_runfiles,
    )
    return [program, RunEnvironmentInfo(inherited_environment = ctx.attr.env_inherit)]

_ATTRS = PYTHON_ATTRS | {
    "arguments": attr.string_list(),
    "backend": attr.label(providers = [platform_common.ToolchainInfo]),
    "compiler": attr.label(),
    "env_inherit": attr.string_list(),
    "library": attr.label(cfg = with_sdk_python),
    "srcs": attr.label_list(allow_files = [".py"]),
    "variables": attr.string_dict(),
}
_python_test = rule(implementation = _program_impl, attrs = _ATTRS, test = True)
python_binary = rule(implementation = _program_impl, attrs = _ATTRS, executable = True)

def pytest_test(name, srcs = None, deps = [], data = [], imports = [], env = {}, needs_compiler = False, has_slow_tests = False, tags = [], **kwargs):
    """Declares a test that runs pytest.

    Args:
        name: The target's name.
        srcs: The files of tests. By default `<name>.py`.
        deps: The libraries that they import.
        data: The files that they read, by their paths from the root of the workspace.
        imports: As for `py_library`.
        env: Environment variables.
        needs_compiler: Whether they need the SDK's g++, which $CXX then names.
        has_slow_tests: Whether some have `@pytest.mark.slow`. Only the manual `<name>_slow` runs those.
        tags: As for any test.
        **kwargs: `env_inherit`, common attributes, and `backend`: a torch_backend that $BACKEND_* describes.
    """
    srcs = srcs or [name + ".py"]
    py_library(
        name = name + "_library",
        testonly = True,
        srcs = srcs,
        data = data,
        imports = imports,
        deps = deps + [Label("//tools/torch_checks:pytest_main")],
        tags = ["manual"],
    )
    variants = [(name, "not slow", tags)] + ([(name + "_slow", "slow", depset(tags + ["manual"]).to_list())] if has_slow_tests else [])
    for target, marks, own_tags in variants:
        _python_test(
            name = target,
            srcs = srcs,
            arguments = ["-m", "torch_checks", "-o", "markers=slow", "-m", marks if has_slow_tests else ""],
            compiler = Label("@torch_sdk_compiler//:folder") if needs_compiler else None,
            library = name + "_library",
            tags = own_tags,
            variables = env,
            visibility = ["//tests:__pkg__"],
            **kwargs
        )
