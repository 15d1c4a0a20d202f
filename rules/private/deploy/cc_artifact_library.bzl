"""The rule `cc_artifact_library`, which gives C++ code a typed class for an artifact."""

load("@bazel_skylib//lib:paths.bzl", "paths")
load("@rules_cc//cc:find_cc_toolchain.bzl", "find_cc_toolchain", "use_cc_toolchain")
load("@rules_cc//cc/common:cc_common.bzl", "cc_common")
load("@rules_cc//cc/common:cc_info.bzl", "CcInfo")
load("//rules:providers.bzl", "TorchArtifactInfo")
load("//rules/private:attributes.bzl", "X86_RUNTIME", "is_identifier")
load("//rules/private:script.bzl", "runfiles_path")
load("//rules/private/sdk:transitions.bzl", "for_cc_service")
load(":interface.bzl", "INTERFACE_ATTRS", "write_interface")

def _class_name(ctx):
    words = ctx.label.name.rpartition("/")[2].replace("-", "_").replace(".", "_").split("_")
    name = ctx.attr.cpp_class or "".join([word[:1].upper() + word[1:] for word in words])
    if not all([is_identifier(part) for part in name.removeprefix("::").split("::")]):
        fail("`cpp_class` must be the name of a class, such as acme::Ranker; got {}".format(repr(name)))
    return name

def _cc_artifact_library_impl(ctx):
    artifact = ctx.attr.artifact[TorchArtifactInfo]
    runtime = ctx.attr.runtime_of[0][TorchArtifactInfo].cc_runtime
    if not runtime:
        fail(("`artifact`: this {} artifact has no C++ loader. Use py_artifact_library, or build " +
              "the model for C++ with another back end.").format(artifact.backend))
    header = ctx.actions.declare_file(ctx.label.name + ".h")
    write_interface(ctx, artifact, header, runfiles_path(ctx, artifact.manifest), _class_name(ctx))
    own = CcInfo(compilation_context = cc_common.create_compilation_context(
        headers = depset([header]),
        quote_includes = depset([paths.join(ctx.bin_dir.path, ctx.label.workspace_root).rstrip("/")]),
    ))

    # What the SDK's compiler builds needs a newer C++ library than many hosts have.
    is_sdk = find_cc_toolchain(ctx).toolchain_id == "torch_sdk_gcc"
    return [
        DefaultInfo(files = depset([header]), runfiles = ctx.runfiles(transitive_files = artifact.files)),
        cc_common.merge_cc_infos(direct_cc_infos = [own], cc_infos = [runtime] + ([ctx.attr._libstdcxx[CcInfo]] if is_sdk else [])),
    ]

_cc_artifact_library = rule(
    implementation = _cc_artifact_library_impl,
    attrs = INTERFACE_ATTRS | X86_RUNTIME | {
        "artifact": attr.label(mandatory = True, providers = [TorchArtifactInfo]),
        "cpp_class": attr.string(),
        "runtime_of": attr.label(cfg = for_cc_service, providers = [TorchArtifactInfo]),
        "_cc_toolchain": attr.label(default = "@rules_cc//cc:current_cc_toolchain"),
        "_libstdcxx": attr.label(default = "@torch_sdk_compiler//:libstdcxx"),
    },
    provides = [CcInfo],
    toolchains = use_cc_toolchain(),
)

def cc_artifact_library(name, artifact, cpp_class = None, **kwargs):
    """Declares a C++ library with the header `<name>.h`, whose class has the model's methods, typed.

    It brings the artifact as runfiles, and links only that back end's runtime, which your own
    C++ toolchain builds.

    Args:
        name: The name of the target and of the header.
        artifact: Any artifact target with a C++ loader.
        cpp_class: The class, with any namespaces, such as `acme::Ranker`. By default `name` in CamelCase.
        **kwargs: Common attributes, such as `visibility` and `tags`.
    """
    _cc_artifact_library(name = name, artifact = artifact, runtime_of = artifact, cpp_class = cpp_class, **kwargs)
