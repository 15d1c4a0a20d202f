"""The action that copies files into tars or into a folder."""

load("//rules/private:exporter.bzl", "exporter_attrs", "run_exporter")

ARCHIVE_ATTRS = exporter_attrs(_exporter = "bundle_exporter")

def from_file(file, layer = ""):
    """Returns an entry of `write_archives` for a File."""
    return struct(inputs = [file], source = file.path, layer = layer)

def from_runfiles(program, path, layer):
    """Returns an entry for a path in the runfiles of a FilesToRunProvider. It may be a folder or a symlink."""
    return struct(inputs = [], source = "{}.runfiles/{}".format(program.executable.path, path), layer = layer)

def write_archives(ctx, contents, outputs, programs = []):
    """Registers the action.

    Args:
        ctx: The context of a rule with ARCHIVE_ATTRS.
        contents: An entry for each path in the outputs.
        outputs: A .tar, a .tar.xz or a folder for each layer. The one for "all" gets every entry.
        programs: The FilesToRunProviders that the entries come from.

    Returns:
        The rule's DefaultInfo.
    """
    listing = ctx.actions.declare_file(ctx.label.name + ".contents.json")
    ctx.actions.write(listing, json.encode([(path, each.source, each.layer) for path, each in contents.items()]))
    run_exporter(
        ctx,
        exporter = ctx.attr._exporter[DefaultInfo].files_to_run,
        command = "bundle",
        args = ["--contents", listing] + [word for layer, file in outputs.items() for word in ("--output", layer, file)],
        inputs = [listing] + [file for each in contents.values() for file in each.inputs],
        tools = programs,
        outputs = outputs.values(),
        mnemonic = "ArtifactBundle",
        progress_message = "Bundling %{label}",
    )
    return DefaultInfo(files = depset(outputs.values()), runfiles = ctx.runfiles(outputs.values()))
