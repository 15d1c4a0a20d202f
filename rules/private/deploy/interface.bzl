"""Registers the action that writes an artifact's typed class."""

load("//rules/private:exporter.bzl", "exporter_attrs", "run_exporter")

INTERFACE_ATTRS = exporter_attrs(_exporter = "interface_exporter")

def write_interface(ctx, artifact, output, place, cpp_class = None):
    """Writes a header or a Python module.

    Args:
        ctx: The context of a rule with INTERFACE_ATTRS.
        artifact: Its TorchArtifactInfo.
        output: The file to write.
        place: The path by which the class finds the manifest.
        cpp_class: For C++, the name of the class.
    """
    run_exporter(
        ctx,
        exporter = ctx.attr._exporter[DefaultInfo].files_to_run,
        command = "interface",
        args = ["--manifest", artifact.manifest, "--output", output, "--place=" + place] + (["--cpp-class", cpp_class] if cpp_class else []),
        inputs = [artifact.manifest],
        outputs = [output],
        mnemonic = "ArtifactInterface",
        progress_message = "Writing the class of %{label}",
    )
