"""The rule `artifact_bundle`, which packs artifacts, a binary and a Triton repository into tars."""

load("@bazel_skylib//lib:paths.bzl", "paths")
load("@bazel_skylib//lib:shell.bzl", "shell")
load("@rules_cc//cc/common:cc_info.bzl", "CcInfo")
load("@rules_python//python:py_runtime_info.bzl", "PyRuntimeInfo")
load("//rules:providers.bzl", "TorchArtifactInfo")
load("//rules/private:attributes.bzl", "inherited")
load("//rules/private:script.bzl", "runfiles_path")
load(":archive.bzl", "ARCHIVE_ATTRS", "from_file", "from_runfiles", "write_archives")
load(":triton_repository.bzl", "TritonServerInfo", "server_of")

_LAYERS = ["runtime", "code", "weights"]  # From the one that changes least often.

# A py_binary starts with the python3 on PATH, only to find its own. A container may have none.
_PYTHON_LAUNCHER = """\
#!/bin/sh
export RUNFILES_DIR="$(readlink -f "$0").runfiles"
read -r first_line < "$RUNFILES_DIR"/{program}
case "$first_line" in *python*) exec "$RUNFILES_DIR"/{python} "$RUNFILES_DIR"/{program} "$@" ;; esac
exec "$RUNFILES_DIR"/{program} "$@"
"""

def program_contents(ctx, info):
    """Lays out a program and its runfiles as Bazel does, so that its rpaths still find its libraries.

    Args:
        ctx: The rule's context.
        info: The program's DefaultInfo.

    Returns:
        A File for each path in the tar.
    """
    program, runfiles = info.files_to_run.executable, info.default_runfiles
    root = "bin/{}.runfiles/".format(program.basename)
    return dict(
        [("bin/" + program.basename, program)] +
        [(root + runfiles_path(ctx, file), file) for file in runfiles.files.to_list()] +
        [(root + ctx.workspace_name + "/" + link.path, link.target_file) for link in runfiles.symlinks.to_list()] +
        [(root + link.path, link.target_file) for link in runfiles.root_symlinks.to_list()],
    )

def _layer_of(file):
    """The exporter then moves each artifact's files to the layer of weights."""
    return "runtime" if file.owner.workspace_name else "code"

def _binary_contents(ctx):
    binary, info = ctx.attr.binary, ctx.attr.binary[DefaultInfo]
    files, program = program_contents(ctx, info), info.files_to_run
    if PyRuntimeInfo not in binary:
        if CcInfo not in binary:
            fail("`binary` must be a cc_binary or a py_binary")
        return {path: from_file(file, _layer_of(file)) for path, file in files.items()}
    main = "bin/" + program.executable.basename
    root = main + ".runfiles/"
    layers = {path.removeprefix(root): _layer_of(file) for path, file in files.items() if path != main}
    for name in info.default_runfiles.empty_filenames.to_list():
        layers[paths.normalize(paths.join(ctx.workspace_name, name))] = "runtime" if name.startswith("../") else "code"
    layers |= {"_repo_mapping": "code"} if program.repo_mapping_manifest else {}
    launcher, python = program.executable, binary[PyRuntimeInfo].interpreter
    if python:
        launcher = ctx.actions.declare_file(ctx.label.name + ".launcher")
        words = {name: shell.quote(runfiles_path(ctx, file)) for name, file in dict(program = program.executable, python = python).items()}
        ctx.actions.write(launcher, _PYTHON_LAUNCHER.format(**words))
    return {root + path: from_runfiles(program, path, layer) for path, layer in layers.items()} | {main: from_file(launcher, "code")}

def _server_contents(ctx):
    server, program = ctx.attr.server[TritonServerInfo], ctx.attr.server[DefaultInfo].files_to_run
    contents = {}
    for path in server.files:
        top, _, below = (path.split("/") + [""])[:3]
        layer = {"bin": "code", "triton": "runtime"}.get(top, "runtime" if below == "runtime" else "weights")
        contents[path] = from_runfiles(program, server.models.root + "/" + path, layer)
    return contents

def _artifact_bundle_impl(ctx):
    folder = (ctx.attr.package_dir or "opt/" + ctx.label.name).strip("/")
    programs = [each[DefaultInfo].files_to_run for each in [ctx.attr.binary, ctx.attr.server] if each]
    if ".." in folder.split("/"):
        fail("`package_dir` must stay within the tar, got {}".format(repr(ctx.attr.package_dir)))
    if programs and paths.normalize(folder) == ".":
        fail("With `binary` or `repository`, `package_dir` cannot be the root: the tar's bin/ would replace a container's own")
    if not ctx.attr.artifacts and not programs:
        fail("Give `artifacts`, `binary` or `repository`")
    artifacts = [each[TorchArtifactInfo] for each in ctx.attr.artifacts]
    wanted = [("artifacts/" + paths.relativize(file.path, each.manifest.dirname), from_file(file, "weights")) for each in artifacts for file in each.files.to_list()]
    wanted += _binary_contents(ctx).items() if ctx.attr.binary else []
    wanted += _server_contents(ctx).items() if ctx.attr.server else []
    contents = {}
    for path, entry in wanted:
        other = contents.setdefault(paths.normalize(paths.join(folder, path)), entry)
        if other.source != entry.source:
            fail("{} and {} would both be {}. Rename one".format(other.source, entry.source, path))
    suffixes = {layer: ".{}.tar".format(layer) for layer in _LAYERS} if ctx.attr.layers else {"all": ".tar"}
    tars = {layer: ctx.actions.declare_file(ctx.label.name + suffix) for layer, suffix in suffixes.items()}
    return [write_archives(ctx, contents, tars, programs), OutputGroupInfo(**{layer: [tar] for layer, tar in tars.items()})]

_artifact_bundle = rule(
    implementation = _artifact_bundle_impl,
    attrs = ARCHIVE_ATTRS | {
        "artifacts": attr.label_list(providers = [TorchArtifactInfo]),
        "binary": attr.label(executable = True, cfg = "target"),
        "layers": attr.bool(),
        "package_dir": attr.string(),
        "server": attr.label(executable = True, cfg = "target", providers = [TritonServerInfo]),
    },
)

def artifact_bundle(name, artifacts = [], binary = None, repository = None, layers = False, package_dir = None, **kwargs):
    """Writes `<name>.tar`, which is reproducible and fit for a [container layer](../how-to/deploy.md#bundle-a-container-layer).

    Args:
        name: The target's name.
        artifacts: Any artifact targets. They and their manifests go into `artifacts/`.
        binary: A `cc_binary` or a `py_binary`. It goes into `bin/` with its runfiles: its data, and its libraries or its Python.
        repository: A `triton_repository`. It goes into `models/`, and `bin/serve` starts Triton on it.
        layers: Whether to write three tars instead, which are the targets `<name>.runtime`, `<name>.code` and `<name>.weights`.
        package_dir: The tar's top-level folder. By default `opt/<name>`.
        **kwargs: Common attributes, such as `visibility` and `tags`.
    """
    server = server_of(repository) if repository else None
    _artifact_bundle(name = name, artifacts = artifacts, binary = binary, server = server, layers = layers, package_dir = package_dir, **kwargs)
    for layer in _LAYERS if layers else []:
        native.filegroup(name = "{}.{}".format(name, layer), srcs = [name], output_group = layer, **inherited(kwargs, manual = True))
