"""The rule `huggingface_model`, which declares a model by the files of its repository."""

load("@bazel_skylib//lib:paths.bzl", "paths")
load("@rules_python//python:py_info.bzl", "PyInfo")
load("//rules:providers.bzl", "TorchModelInfo")
load("//rules/private:attributes.bzl", "decode_dims")
load("//rules/private:python.bzl", "library_files")
load("//rules/private:script.bzl", "runfiles_path")
load("//rules/private/sdk:folder.bzl", "find_sdk_folders", "sdk_folders_of")
load("//rules/private/sdk:transitions.bzl", "sdk_library")
load("//tools/torch_huggingface:file_names.bzl", "is_config_or_tokenizer")
load(":actions.bzl", "MODEL_ACTION_ATTRS", "run_model", "write_listing")
load(":declaration.bzl", "REFERENCES_ATTRS", "declare_with_references", "outside_of", "references_fields")
load(":torch_model.bzl", "capture")

_PIN = "bazel run @rules_torch_export//tools/torch_huggingface:pin -- <owner>/<model>"

def _repository(ctx):
    """Returns the folder that holds config.json, and the files by their paths in it."""

    # huggingface_files keeps all but the checkpoint in its runfiles.
    runfiles = [target[DefaultInfo].default_runfiles.files for target in ctx.attr.files]
    files = {runfiles_path(ctx, file): file for file in depset(ctx.files.files, transitive = runfiles).to_list()}
    configs = sorted([(path.count("/"), path) for path, file in files.items() if file.basename == "config.json"])
    if not configs:
        fail("`files` lacks config.json. List every file that save_pretrained wrote, as glob([\"my_model/**\"]) does. For a model on the Hub, this prints what it needs: " + _PIN)
    folder = paths.dirname(configs[0][1])
    if len(configs) > 1 and configs[0][0] == configs[1][0]:
        fail("`files` holds two models, {} and {}. List the files of one".format(configs[0][1], configs[1][1]))
    for path, file in files.items():
        if not path.startswith(folder + "/") and (is_config_or_tokenizer(file.basename) or _is_checkpoint(file.basename)):
            fail("`files` must be in one folder, but {} is outside {}".format(path, folder))
    return folder, {path.removeprefix(folder + "/"): file for path, file in files.items() if path.startswith(folder + "/")}

def _is_checkpoint(name):
    return name.endswith((".safetensors", ".index.json")) or (name.startswith("pytorch_model") and name.endswith(".bin"))

def _huggingface_model_impl(ctx):
    folder, files = _repository(ctx)

    # sentence-transformers keeps modules in folders. Any other folder is a trainer's checkpoint.
    depth = 1 if "modules.json" in files else 0
    used = {path: file for path, file in files.items() if path.count("/") <= depth}
    weights = [file for file in used.values() if _is_checkpoint(file.basename)]
    configs = [file for file in used.values() if is_config_or_tokenizer(file.basename)]
    assets = [file for path, file in used.items() if is_config_or_tokenizer(path)]

    (library,) = ctx.attr._library
    sdk_folders = sdk_folders_of([library]).to_list()
    without_weights = outside_of(sdk_folders, depset(configs + ctx.files.samples, transitive = [library_files(library)]))
    main = runfiles_path(ctx, ctx.file._main)
    partial_spec = ctx.actions.declare_file(ctx.label.name + ".partial_model.json")
    ctx.actions.write(partial_spec, json.encode({
        "factory": "make_model",
        "factory_args": repr({
            "dims": decode_dims(ctx),
            "folder": folder,
            "kv_cache_dtype": ctx.attr.kv_cache_dtype,
            "sample_files": [runfiles_path(ctx, file) for file in ctx.files.samples],
            "task": ctx.attr.task or None,
        }),
        "factory_loads_weights": True,
        "imports": library[PyInfo].imports.to_list(),
        "main": main,
        "module": "torch_huggingface.factory",
        "runfiles": True,
        "weights": [runfiles_path(ctx, file) for file in weights],
    }))
    spec = ctx.actions.declare_file(ctx.label.name + ".model.json")
    description = ctx.actions.declare_file(ctx.label.name + ".task/huggingface_task.json")
    run_model(
        ctx,
        struct(listing = write_listing(ctx, without_weights, sdk_folders, ".configs.txt"), sdk_folders = sdk_folders, sources = without_weights, spec = partial_spec),
        command = "describe",
        args = ["--spec", spec, "--description", description],
        outputs = [spec, description],
        mnemonic = "HuggingFaceDescribe",
        progress_message = "Reading the configs of %{label}",
    )
    sources = depset(weights, transitive = [without_weights])
    model = struct(
        dims = None,
        listing = write_listing(ctx, sources, sdk_folders),
        metric = "",
        pipeline = ctx.attr._pipeline[0],
        sdk_folders = sdk_folders,
        signature = ctx.actions.declare_file(ctx.label.name + ".signature.json"),
        sources = sources,
        spec = spec,
        **references_fields(ctx, weights)
    )
    return capture(ctx, model, assets + [description])

_huggingface_model = rule(
    implementation = _huggingface_model_impl,
    attrs = MODEL_ACTION_ATTRS | REFERENCES_ATTRS | {
        "dims": attr.string(),
        "files": attr.label_list(allow_files = True, mandatory = True),
        "kv_cache_dtype": attr.string(values = ["float16", "float32"]),
        "samples": attr.label_list(allow_files = True),
        "task": attr.string(),
        "_library": sdk_library("//tools/torch_huggingface", aspects = [find_sdk_folders]),
        "_main": attr.label(default = "//tools/torch_huggingface:factory.py", allow_single_file = True),
        "_pipeline": sdk_library("//runtime/python:pipeline"),
    },
    provides = [TorchModelInfo],
)

def huggingface_model(name, files, task = None, dims = {}, references = None, samples = [], kv_cache_dtype = "float32", **kwargs):
    """Declares a model of transformers, sentence-transformers or timm, with no Python of your own.

    Every rule that takes a `torch_model` takes it too, and it has the same `.update` and `.test`.
    [Use a Hugging Face model](../how-to/huggingface.md) lists the tasks and their dims.

    Args:
        name: The target's name.
        files: A `huggingface_files` repository such as `"@minilm"`, or a list of the files that `save_pretrained` wrote.
        task: The Hub's name for the task, such as `text-classification`. By default, the one that the model was saved for.
        dims: Sizes in place of the model's own, in the form that `torch_model` takes, such as `{"context": 1024}`.
        references: The `.safetensors` file in this package that holds inputs and eager outputs. It need not exist yet.
        samples: Your own images, sound files, or UTF-8 files with a text on each line. Tests and references then use them in place of the built-in samples, and quantization calibrates on them.
        kv_cache_dtype: `"float16"` halves the memory of a generator's KV cache, and decodes long sequences faster.
        **kwargs: Common attributes, such as `visibility` and `tags`.
    """
    declare_with_references(
        _huggingface_model,
        name = name,
        files = [files] if type(files) in ("string", "Label") else files,
        task = task,
        dims = json.encode(dims),
        references = references,
        samples = samples,
        kv_cache_dtype = kv_cache_dtype,
        **kwargs
    )
