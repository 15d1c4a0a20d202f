"""The `.update` target of a torch_model, which writes its references into the source tree."""

load("@bazel_skylib//lib:shell.bzl", "shell")
load("//rules:providers.bzl", "TorchModelInfo")
load("//rules/private:script.bzl", "failing_script", "in_runfiles", "runfiles_script")

# A build action has made the new file already, so this only replaces the old one atomically.
_REPLACE = """\
target="${BUILD_WORKSPACE_DIRECTORY:?start this with bazel run}/$path"
mkdir -p "${target%/*}"
partial="$target.partial.$$"
trap 'rm -f "$partial"' EXIT
trap 'exit 130' HUP INT TERM
cat "$fresh" >"$partial"
sync "$partial"
mv -f "$partial" "$target"
printf 'Wrote %s\\n' "$path"\
"""

def _update_references_impl(ctx):
    model = ctx.attr.model[TorchModelInfo]
    if not model.references_path:
        return failing_script(ctx, 'First give the model `references = "{}.references.safetensors"`.'.format(ctx.attr.model.label.name))
    if ctx.label.workspace_name:
        return failing_script(ctx, "The model belongs to another repository. Update its references there.")
    lines = [
        "path=" + shell.quote(model.references_path),
        "fresh=" + in_runfiles(ctx, model.fresh_references),
        _REPLACE,
    ]
    return runfiles_script(ctx, lines, ctx.runfiles([model.fresh_references]))

update_references = rule(
    implementation = _update_references_impl,
    attrs = {"model": attr.label(mandatory = True, providers = [TorchModelInfo])},
    executable = True,
)
