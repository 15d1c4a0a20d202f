"""The rule `triton_repository`, which writes what Triton Inference Server loads, and its `.serve` target."""

load("@torch_sdk//:version.bzl", "PYTHON_VERSION")
load("//rules/private:attributes.bzl", "inherited")
load("//rules/private:script.bzl", "in_runfiles", "runfiles_script")
load(":archive.bzl", "ARCHIVE_ATTRS", "from_runfiles", "write_archives")
load(":triton_models.bzl", "TritonModelsInfo", "triton_models")

TritonServerInfo = provider(
    doc = "A Triton server beside its models, in the target's runfiles.",
    fields = {
        "files": "dict of str to File: the content of the folder `models.root`.",
        "models": "TritonModelsInfo",
    },
)

def _triton_repository_impl(ctx):
    models, program = ctx.attr.models[TritonModelsInfo], ctx.attr.models[DefaultInfo].files_to_run
    folder = ctx.actions.declare_directory(ctx.label.name)
    contents = {path: from_runfiles(program, models.root + "/models/" + path, "") for path in models.files}
    return [write_archives(ctx, contents, {"all": folder}, [program]), models]

_triton_repository = rule(
    implementation = _triton_repository_impl,
    attrs = ARCHIVE_ATTRS | {"models": attr.label(providers = [TritonModelsInfo], executable = True, cfg = "target")},
)

def _serve_impl(ctx):
    models = ctx.attr.models[TritonModelsInfo]
    files = {"bin/" + file.basename: file for file in ctx.files._launcher}
    files |= {"triton/lib/" + file.basename: file for file in ctx.files._libpython}
    for file in ctx.files._server:
        files["triton/" + file.short_path.partition("/root/")[2].replace("python_backend_stubs/" + PYTHON_VERSION, "backends/python")] = file
    runfiles = ctx.runfiles(root_symlinks = {models.root + "/" + path: file for path, file in files.items()})
    command = 'exec {} "$@"'.format(in_runfiles(ctx, models.root + "/bin/serve"))
    return [
        runfiles_script(ctx, [command], runfiles.merge(ctx.attr.models[DefaultInfo].default_runfiles)),
        TritonServerInfo(files = files | {"models/" + path: file for path, file in models.files.items()}, models = models),
    ]

_serve = rule(
    implementation = _serve_impl,
    attrs = {
        "models": attr.label(providers = [TritonModelsInfo]),
        "_launcher": attr.label_list(default = ["//tools/torch_triton:serve", "//tools/torch_triton:serve.py"], allow_files = True),
        "_libpython": attr.label(default = "@torch_sdk_python//:libpython"),
        "_server": attr.label(default = "@torch_sdk_wheels_triton_server//:files"),
    },
    executable = True,
)

# buildifier: disable=unnamed-macro
def server_of(repository):
    """Returns the label of a triton_repository's `.serve` target."""
    label = native.package_relative_label(repository)
    return label.same_package_label(label.name + ".serve")

def triton_repository(name, artifacts, version = 1, max_sequences = 128, sequence_timeout = 60, **kwargs):
    """Writes the folder `<name>`, a model repository for Triton Inference Server.

    Each artifact becomes a model of its own name. That of a `huggingface_model` also becomes
    `<artifact>_pipeline`, which takes text, images or sound. `bazel run :<name>.serve` starts Triton
    on them, and passes its arguments on. See [Serve with Triton](../how-to/triton.md).

    Args:
        name: The target's name.
        artifacts: Any artifact targets.
        version: The version that each model gets.
        max_sequences: How many sequences a model with state, or a generator, holds at once. Further ones wait.
        sequence_timeout: After how many seconds without a request a sequence ends.
        **kwargs: Common attributes, such as `visibility` and `tags`.
    """
    models, common = name + ".models", inherited(kwargs, manual = True)
    triton_models(
        name = models,
        artifacts = artifacts,
        max_sequences = max_sequences,
        sequence_timeout = sequence_timeout,
        version = version,
        **(common | {"visibility": ["//visibility:private"]})
    )
    _triton_repository(name = name, models = models, **kwargs)
    _serve(name = name + ".serve", models = models, **common)
