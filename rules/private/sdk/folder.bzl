"""Hands an SDK folder to the actions of models that depend on it.

Bazel 7 warns about each source folder among an action's inputs, but not about one in a tool's
runfiles. So each folder of wheels is the runfiles of a tool that is never run.
"""

SdkFoldersInfo = provider(
    doc = "The folders of wheels that a target depends on.",
    fields = {"folders": "depset of struct: `files`, and the `tool` whose runfiles they are."},
)

def _sdk_folder_impl(ctx):
    stub = ctx.actions.declare_file(ctx.label.name + ".sh")
    ctx.actions.write(stub, "", is_executable = True)
    return DefaultInfo(executable = stub, files = depset(), runfiles = ctx.runfiles(ctx.files.srcs))

sdk_folder = rule(
    implementation = _sdk_folder_impl,
    attrs = {
        "srcs": attr.label_list(allow_files = True),
        "whole": attr.label(doc = "The folder that this is a part of, which actions take instead."),
    },
    executable = True,
)

_EDGES = ["data", "deps", "srcs"]

def sdk_folders_of(targets):
    return depset(transitive = [target[SdkFoldersInfo].folders for target in targets if type(target) == "Target" and SdkFoldersInfo in target])

def _find_sdk_folders_impl(target, ctx):
    if ctx.rule.kind == "sdk_folder":
        whole = (ctx.rule.attr.whole or target)[DefaultInfo]
        folder = struct(files = whole.default_runfiles.files, tool = whole.files_to_run)
        return SdkFoldersInfo(folders = depset([folder]))
    edges = [getattr(ctx.rule.attr, edge, None) for edge in _EDGES]
    return SdkFoldersInfo(folders = sdk_folders_of([target for edge in edges if type(edge) == "list" for target in edge]))

find_sdk_folders = aspect(implementation = _find_sdk_folders_impl, attr_aspects = _EDGES)
