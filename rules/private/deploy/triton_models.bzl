"""Lays out the models of a `triton_repository`, without copying any file."""

load("@bazel_skylib//lib:paths.bzl", "paths")
load("//rules:providers.bzl", "TorchArtifactInfo")
load("//rules/private:exporter.bzl", "exporter_attrs")
load("//rules/private:python.bzl", "PYTHON_ATTRS", "import_roots", "library_files")
load("//rules/private:script.bzl", "runfiles_path", "runfiles_script")
load("//rules/private/model:actions.bzl", "run_model")
load("//rules/private/sdk:transitions.bzl", "sdk_library")

TritonModelsInfo = provider(
    doc = "The layout of a Triton model repository.",
    fields = {
        "artifacts": "dict of str to TorchArtifactInfo: what each model of tensors serves.",
        "files": "dict of str to File: the content, by its path in the repository.",
        "root": "str: where the target's runfiles have that content, in a folder `models`.",
    },
)

# Triton puts a model's name and folder into a shell command.
_ALLOWED = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"

def _runtime(ctx, name, libraries):
    """Returns the content of a model's folder `runtime`: Python, and the packages that it imports."""
    libraries = [ctx.attr._numpy] + ctx.attr._handlers + libraries
    imports = ctx.actions.declare_file("{}/{}/imports.pth".format(ctx.label.name, name))
    ctx.actions.write(imports, "".join(["packages/{}\n".format(root) for root in import_roots(libraries) + [ctx.workspace_name]]))
    files = {"packages/" + runfiles_path(ctx, file): file for file in depset(transitive = [library_files(each) for each in libraries]).to_list()}

    # A folder of wheels holds its parts already, and Triton needs another NumPy than the SDK's.
    whole = tuple([path + "/" for path in files if path.endswith("/root")])
    files = {path: file for path, file in files.items() if not path.startswith(whole) and "torch_sdk_wheels_numpy/root/numpy" not in path}
    (python,) = [file for file in ctx.files._python_files if file.basename == "root"]
    return files | {"bin/activate": ctx.file._activate, "imports.pth": imports, "python": python}

def _models_of(ctx, target):
    """Returns the content of the folders of the one or two models that serve an artifact."""
    name, artifact = paths.basename(target.label.name), target[TorchArtifactInfo]
    if any([each not in _ALLOWED for each in name.elems()]):
        fail("Triton allows only ASCII letters, digits, '.', '_' and '-' in a model's name. Rename {}".format(target.label))
    model, models = artifact.model, {}
    kinds = [("--tensors", name, [])] + ([("--pipeline", name + "_pipeline", [model.pipeline])] if model.pipeline else [])
    inputs, outputs = [model.signature, artifact.manifest], []
    args = ["--signature", model.signature, "--manifest", artifact.manifest]
    args += ["--max-sequences", str(ctx.attr.max_sequences), "--sequence-timeout", str(ctx.attr.sequence_timeout)]
    for flag, model_name, libraries in kinds:
        config = ctx.actions.declare_file("{}/{}/config.pbtxt".format(ctx.label.name, model_name))
        warmup = ctx.actions.declare_directory("warmup", sibling = config)
        args += [flag, config, warmup]
        outputs += [config, warmup]

        # Beside model.py, a library of machine code would hide the Python module of its name.
        version = {"artifact/" + paths.relativize(file.path, artifact.manifest.dirname): file for file in artifact.files.to_list()}
        version |= {"model.py": ctx.file._model, "__pycache__": ctx.file._no_bytecode}
        models[model_name] = (
            {"config.pbtxt": config, "warmup": warmup} |
            {"{}/{}".format(ctx.attr.version, path): file for path, file in version.items()} |
            {"runtime/" + path: file for path, file in _runtime(ctx, model_name, libraries + artifact.py_runtime).items()}
        )
    if model.pipeline:
        inputs += [file for file in model.assets if file.basename == "huggingface_task.json"]
        args += ["--description", inputs[-1]]
    run_model(
        ctx,
        model,
        command = "triton-model",
        args = args,
        inputs = inputs,
        outputs = outputs,
        mnemonic = "TritonConfig",
        progress_message = "Writing Triton's config of " + name,
    )
    return models

def _triton_models_impl(ctx):
    if not ctx.attr.artifacts:
        fail("`artifacts` is empty")
    for attribute in ["max_sequences", "sequence_timeout", "version"]:
        if getattr(ctx.attr, attribute) < 1:
            fail("`{}` must be 1 or more".format(attribute))
    models = {}
    for target in ctx.attr.artifacts:
        for name, content in _models_of(ctx, target).items():
            if name in models:
                fail("Two models would be named {}. Rename {}".format(name, target.label))
            models[name] = content
    files = {name + "/" + path: file for name, content in models.items() for path, file in content.items()}
    root = paths.join("_triton", ctx.label.workspace_name, ctx.label.package, ctx.label.name)
    runfiles = ctx.runfiles(root_symlinks = {root + "/models/" + path: file for path, file in files.items()})
    artifacts = {paths.basename(each.label.name): each[TorchArtifactInfo] for each in ctx.attr.artifacts}
    return [runfiles_script(ctx, [], runfiles), TritonModelsInfo(artifacts = artifacts, files = files, root = root)]

# It is a program, since Bazel 7 warns about a source folder among an action's inputs, but not in a tool's runfiles.
triton_models = rule(
    implementation = _triton_models_impl,
    attrs = PYTHON_ATTRS | exporter_attrs(_exporter = "triton_exporter") | {
        "artifacts": attr.label_list(providers = [TorchArtifactInfo]),
        "max_sequences": attr.int(),
        "sequence_timeout": attr.int(),
        "version": attr.int(),
        "_activate": attr.label(default = "//tools/torch_triton:activate", allow_single_file = True),
        "_handlers": sdk_library("//runtime/python:triton"),
        "_model": attr.label(default = "//tools/torch_triton:model.py", allow_single_file = True),
        "_no_bytecode": attr.label(default = "//tools/torch_triton:no_bytecode.txt", allow_single_file = True),
        "_numpy": attr.label(default = "@torch_sdk_wheels_triton_backend//:wheels"),
    },
    executable = True,
)
