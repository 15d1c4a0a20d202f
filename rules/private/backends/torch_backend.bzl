"""Declares a back end: its exporter, its runtimes and its toolchain."""

load("@rules_cc//cc/common:cc_info.bzl", "CcInfo")
load("@rules_python//python:py_info.bzl", "PyInfo")
load("//rules/private:attributes.bzl", "LINUX_AARCH64", "LINUX_X86_64")
load("//rules/private:exporter.bzl", "exporter_program")
load("//rules/private/sdk:folder.bzl", "find_sdk_folders", "sdk_folders_of")
load("//rules/private/sdk:transitions.bzl", "as_python_runtime", "sdk_library", "with_sdk_cc", "with_sdk_python")

def _backend_impl(ctx):
    same = ["compile_mnemonic", "module", "name_in_manifests", "suffixes"]
    return platform_common.ToolchainInfo(
        cc_runtime = ctx.attr.cc_runtime[0][CcInfo] if ctx.attr.cc_runtime else None,
        cc_test_runner = ctx.attr.cc_test_runner[0] if ctx.attr.cc_test_runner else None,
        compiler = ctx.files.compiler,
        exporter = ctx.attr.exporter[DefaultInfo].files_to_run,
        library = ctx.attr.library[0],
        py_runtime = ctx.attr.py_runtime[0] if ctx.attr.py_runtime else None,
        py_runtime_folders = sdk_folders_of(ctx.attr.py_runtime),
        py_test_runner = ctx.attr._py_test_runner[0] if ctx.attr.py_runtime else None,
        **{name: getattr(ctx.attr, name) for name in same}
    )

# The artifact, test and library rules know a back end only through this.
_backend = rule(
    implementation = _backend_impl,
    attrs = {
        "cc_runtime": attr.label(providers = [CcInfo], cfg = with_sdk_cc),
        "cc_test_runner": attr.label(executable = True, cfg = with_sdk_cc),
        "compile_mnemonic": attr.string(),
        "compiler": attr.label(),
        "exporter": attr.label(executable = True, cfg = "exec"),
        "library": attr.label(providers = [PyInfo], cfg = with_sdk_python),
        "module": attr.string(),
        "name_in_manifests": attr.string(),
        "py_runtime": attr.label(providers = [PyInfo], cfg = as_python_runtime, aspects = [find_sdk_folders]),
        "suffixes": attr.string_list(),
        "_py_test_runner": sdk_library("//tools/torch_checks:artifact_checks"),
    },
)

def torch_backend(name, library, module, py_runtime, suffixes, compile_mnemonic, name_in_manifests = None, cc_runtime = None, cc_test_runner = None, needs_compiler = False, builds_for_aarch64 = False):
    """Declares a back end as `<name>`, with the toolchain type `<name>_type` and its toolchains.

    Register those with `register_toolchains("//the/package:all")`.

    Args:
        name: The back end's name.
        library: The `py_library` that holds `module`. It depends on `@rules_torch_export//tools/torch_exporter/backends`.
        module: The Python package with the modules `compiling` and `linking`.
        py_runtime: The `py_library` that holds the Python loader.
        suffixes: The suffixes of an artifact's files, main file first.
        compile_mnemonic: The mnemonic of the compile action.
        name_in_manifests: The manifest's `backend`, which chooses the loader. By default `name`.
        cc_runtime: The `cc_library` that holds the C++ loader, if there is one.
        cc_test_runner: A `cc_binary` that links `cc_runtime` and `@rules_torch_export//runtime/cc:test_runner_main`.
        needs_compiler: Whether compiling needs the SDK's g++.
        builds_for_aarch64: Whether it can also build for Linux aarch64. Such artifacts get no runtimes, since the SDK's are for x86-64.
    """
    native.toolchain_type(name = name + "_type")
    runtimes = dict(cc_runtime = cc_runtime, cc_test_runner = cc_test_runner, py_runtime = py_runtime)
    variants = [("", LINUX_X86_64, runtimes)] + ([("_aarch64", LINUX_AARCH64, {})] if builds_for_aarch64 else [])
    for variant, platform, runtime_attributes in variants:
        compiler = Label("@torch_sdk_compiler{}//:folder".format(variant)) if needs_compiler else None

        # These are manual, so that a wildcard fetches no back end that its targets do not use.
        exporter_program(
            name = name + variant + "_exporter",
            commands = ["compile", "explain", "link", "validate"],
            compiler = compiler,
            libraries = [library, py_runtime],
            tags = ["manual"],
        )
        _backend(
            name = name + variant,
            compile_mnemonic = compile_mnemonic,
            compiler = compiler,
            exporter = name + variant + "_exporter",
            library = library,
            module = module,
            name_in_manifests = name_in_manifests or name,
            suffixes = suffixes,
            tags = ["manual"],
            **runtime_attributes
        )
        native.toolchain(
            name = name + variant + "_toolchain",
            exec_compatible_with = LINUX_X86_64,
            target_compatible_with = platform,
            toolchain = name + variant,
            toolchain_type = name + "_type",
        )
