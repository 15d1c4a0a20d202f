"""The rule `artifact_bundle`, which packs artifacts and a binary into a tar."""

load("@bazel_skylib//lib:paths.bzl", "paths")
load("@rules_cc//cc/common:cc_info.bzl", "CcInfo")
load("//rules:providers.bzl", "TorchArtifactInfo")
load("//rules/private:exporter.bzl", "exporter_attrs", "run_exporter")
load("//rules/private:script.bzl", "runfiles_path")

TAR_ATTRS = exporter_attrs(_exporter = "bundle_exporter")

def _binary_contents(ctx):
    if CcInfo not in ctx.attr.binary:
        fail("`binary` must be a cc_binary. For a Python service, bundle only the artifacts, and install the runtime's wheel")
    return program_contents(ctx, ctx.attr.binary[DefaultInfo])

def program_contents(ctx, info):
    """Lays out a program and its runfiles as Bazel does, so that its rpaths still find its libraries.

    Args:
        ctx: The rule's context.
        info: The program's DefaultInfo.

    Returns:
        Pairs of a path in the tar and a File.
    """
    program, runfiles = info.files_to_run.executable, info.default_runfiles
    root = "bin/{}.runfiles/".format(program.basename)
    return (
        [("bin/" + program.basename, program)] +
        [(root + runfiles_path(ctx, file), file) for file in runfiles.files.to_list()] +
        [(root + ctx.workspace_name + "/" + link.path, link.target_file) for link in runfiles.symlinks.to_list()] +
        [(root + link.path, link.target_file) for link in runfiles.root_symlinks.to_list()]
    )

def _artifact_bundle_impl(ctx):
    folder = (ctx.attr.package_dir or "opt/" + ctx.label.name).strip("/")
    if ".." in folder.split("/"):
        fail("`package_dir` must stay within the tar, got {}".format(repr(ctx.attr.package_dir)))
    if ctx.attr.binary and paths.normalize(folder) == ".":
        fail("With `binary`, `package_dir` cannot be the root: the tar's bin/ would replace a container's own")
    if not ctx.attr.artifacts and not ctx.attr.binary:
        fail("Give `artifacts`, `binary` or both")
    artifacts = [each[TorchArtifactInfo] for each in ctx.attr.artifacts]
    wanted = [("artifacts/" + paths.relativize(file.path, each.manifest.dirname), file) for each in artifacts for file in each.files.to_list()]
    contents = {}
    for path, file in wanted + (_binary_contents(ctx) if ctx.attr.binary else []):
        other = contents.setdefault(paths.normalize(paths.join(folder, path)), file)
        if other != file:
            fail("{} and {} would both be {}. Rename one".format(other.owner, file.owner, path))
    return write_tar(ctx, contents, ".tar")

def write_tar(ctx, contents, suffix):
    """Registers the action that writes a tar.

    Args:
        ctx: The context of a rule with TAR_ATTRS.
        contents: A File for each path in the tar.
        suffix: ".tar", or ".tar.xz" to compress it.

    Returns:
        The rule's DefaultInfo.
    """
    listing = ctx.actions.declare_file(ctx.label.name + ".contents.json")
    ctx.actions.write(listing, json.encode([(path, file.path) for path, file in contents.items()]))
    tar = ctx.actions.declare_file(ctx.label.name + suffix)
    run_exporter(
        ctx,
        exporter = ctx.attr._exporter[DefaultInfo].files_to_run,
        command = "bundle",
        args = ["--contents", listing, "--output", tar],
        inputs = [listing] + contents.values(),
        outputs = [tar],
        mnemonic = "ArtifactBundle",
        progress_message = "Bundling %{label}",
    )
    return DefaultInfo(files = depset([tar]), runfiles = ctx.runfiles([tar]))

artifact_bundle = rule(
    implementation = _artifact_bundle_impl,
    doc = """Writes `<name>.tar`, which is reproducible and fit for a container layer.

The artifacts and their manifests are in `artifacts/`. A binary is in `bin/`, with its runfiles: its
data, and the shared libraries that it links.
""",
    attrs = TAR_ATTRS | {
        "artifacts": attr.label_list(providers = [TorchArtifactInfo], doc = "Any artifact targets."),
        "binary": attr.label(executable = True, cfg = "target", doc = "A `cc_binary`."),
        "package_dir": attr.string(doc = "The tar's top-level folder. By default `opt/<name>`."),
    },
)
