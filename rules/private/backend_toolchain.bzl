"""A back end: its exporter, its runtimes and its test runners."""

load("@rules_cc//cc/common:cc_info.bzl", "CcInfo")
load("@rules_python//python:py_info.bzl", "PyInfo")
load("//rules/private/sdk:folder.bzl", "find_sdk_folders", "sdk_folders_of")
load(":exporter.bzl", "exporter_program")
load(":sdk_cc.bzl", "with_sdk_cc")

LINUX_X86_64 = [Label("@platforms//cpu:x86_64"), Label("@platforms//os:linux")]
LINUX_AARCH64 = [Label("@platforms//cpu:aarch64"), Label("@platforms//os:linux")]

def _torch_backend_toolchain_impl(ctx):
    return platform_common.ToolchainInfo(
        backend = ctx.attr.backend,
        cc_runtime = ctx.attr.cc_runtime[0][CcInfo] if ctx.attr.cc_runtime else None,
        cc_test_runner = ctx.attr.cc_test_runner[0] if ctx.attr.cc_test_runner else None,
        compile_mnemonic = ctx.attr.compile_mnemonic,
        compiler = ctx.files.compiler,
        exporter = ctx.attr.exporter[DefaultInfo].files_to_run,
        exporter_library = ctx.attr.exporter_library,
        exporter_module = ctx.attr.exporter_module,
        py_runtime = ctx.attr.py_runtime,
        py_runtime_folders = sdk_folders_of([ctx.attr.py_runtime]),
        py_test_runner = ctx.attr.py_test_runner,
    )

torch_backend_toolchain = rule(
    implementation = _torch_backend_toolchain_impl,
    doc = "Describes a back end. The test and library rules know back ends only through this.",
    attrs = {
        "backend": attr.string(mandatory = True, doc = "Its name in manifests."),
        "cc_runtime": attr.label(providers = [CcInfo], cfg = with_sdk_cc, doc = "The C++ runtime with this back end, if there is one."),
        "cc_test_runner": attr.label(executable = True, cfg = with_sdk_cc, doc = "What cc_artifact_test runs."),
        "compile_mnemonic": attr.string(mandatory = True, doc = "The mnemonic of its compile action."),
        "compiler": attr.label(doc = "The SDK's C++ compiler, if the exporter needs it."),
        "exporter": attr.label(mandatory = True, executable = True, cfg = "exec", doc = "An exporter that can import `exporter_module`."),
        "exporter_library": attr.label(providers = [PyInfo], doc = "The code of `exporter`, for `.debug`."),
        "exporter_module": attr.string(mandatory = True, doc = "The Python package with `compiling` and `linking`."),
        "py_runtime": attr.label(providers = [PyInfo], aspects = [find_sdk_folders], doc = "The Python runtime with this back end, if the SDK has one for the target platform."),
        "py_test_runner": attr.label(providers = [PyInfo], doc = "What py_artifact_test runs."),
    },
)

def backend(name, compiler = None, exporter = None, name_in_manifests = None, package = None, tags = [], **kwargs):
    """Declares the toolchain `<name>` and its type `<name>_type`, from `//tools:<name>_exporter`.

    Args:
        name: The toolchain's name.
        compiler: As for exporter_program.
        exporter: An exporter_program that holds it already, and so shares its workers.
        name_in_manifests: If it is another.
        package: The back end's package in the exporter, if it has another name.
        tags: For the targets that depend on its libraries.
        **kwargs: Passed to torch_backend_toolchain.
    """
    native.toolchain_type(name = name + "_type")
    library = "//tools:{}_exporter".format(name)
    if not exporter:
        exporter_program(name = name + "_exporter", compiler = compiler, libraries = [library], tags = tags)
    torch_backend_toolchain(
        name = name + "_backend",
        backend = name_in_manifests or name,
        compiler = compiler,
        exporter = exporter or name + "_exporter",
        exporter_library = library,
        exporter_module = "torch_exporter.backends." + (package or name),
        py_test_runner = "//tools:artifact_checks",
        tags = tags,
        **kwargs
    )
    native.toolchain(
        name = name,
        exec_compatible_with = LINUX_X86_64,
        target_compatible_with = LINUX_X86_64,
        toolchain = name + "_backend",
        toolchain_type = name + "_type",
    )

def aarch64_backend(name, of, **kwargs):
    """Declares a toolchain that builds for Linux aarch64. It has no runtimes: the SDK's are for x86-64.

    Args:
        name: The toolchain's name.
        of: The name of the back end's toolchain for x86-64.
        **kwargs: Passed to torch_backend_toolchain.
    """
    torch_backend_toolchain(name = name + "_backend", exporter_module = "torch_exporter.backends." + of, **kwargs)
    native.toolchain(
        name = name,
        exec_compatible_with = LINUX_X86_64,
        tags = kwargs.get("tags"),
        target_compatible_with = LINUX_AARCH64,
        toolchain = name + "_backend",
        toolchain_type = of + "_type",
    )
