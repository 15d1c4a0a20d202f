"""The attributes that describe a model, which torch_model and torchscript_module share."""

load("@bazel_skylib//lib:paths.bzl", "paths")
load("@bazel_skylib//lib:structs.bzl", "structs")
load("@rules_python//python:py_info.bzl", "PyInfo")
load("//rules:providers.bzl", "TorchModelInfo")
load("//rules/private:attributes.bzl", "decode_dims", "display_label", "inherited", "is_identifier", "needing_a_runtime")
load("//rules/private:python.bzl", "library_files")
load("//rules/private:script.bzl", "runfiles_path")
load("//rules/private:source_file.bzl", "if_present", "is_local_file")
load("//rules/private/sdk:folder.bzl", "find_sdk_folders", "sdk_folders_of")
load("//rules/private/sdk:transitions.bzl", "with_sdk_python")
load(":actions.bzl", "MODEL_ACTION_ATTRS", "declare_cases", "write_listing")
load(":model_test.bzl", "model_test")
load(":repo_mapping.bzl", "repo_mapping")
load(":update_references.bzl", "update_references")

REFERENCES_ATTRS = {"references": attr.label_list(allow_files = True), "references_name": attr.string()}

MODEL_ATTRS = MODEL_ACTION_ATTRS | REFERENCES_ATTRS | {
    "allow_narrowing": attr.bool(),
    "calibration": attr.string(),
    "cases": attr.string(),
    "data": attr.label_list(allow_files = True, cfg = with_sdk_python, aspects = [find_sdk_folders]),
    "deps": attr.label_list(providers = [PyInfo], cfg = with_sdk_python, aspects = [find_sdk_folders]),
    "dims": attr.string(),
    "factory": attr.string(mandatory = True),
    "factory_args": attr.string(),
    "ignore_keys": attr.string_list(),
    "inputs": attr.string(),
    "main": attr.label(allow_single_file = [".py"]),
    "max_drop": attr.string(default = "null"),
    "methods": attr.string_list(),
    "metric": attr.string(),
    "rename_keys": attr.string_dict(),
    "repo_mapping": attr.label(),
    "seed": attr.string(),
    "srcs": attr.label_list(allow_files = [".py"], allow_empty = False, mandatory = True),
    "strict": attr.bool(),
    "weights": attr.label_list(allow_files = True),
}

def _main(ctx):
    sources = ctx.files.srcs
    if ctx.file.main:
        if ctx.file.main not in sources:
            fail("`main` is {}, which is not in `srcs`".format(ctx.file.main.short_path))
        return ctx.file.main
    candidates = sources if len(sources) == 1 else [file for file in sources if file.basename == ctx.label.name + ".py"]
    if len(candidates) != 1:
        fail("`main` must say which of `srcs` defines the factory, since none is named {}.py".format(ctx.label.name))
    return candidates[0]

def _with_paths(ctx, text):
    """Expands `$(rootpath label)` and its kin to a path from the folder that the model runs in."""
    for function in ["rootpath", "location", "execpath"]:
        text = text.replace("$({} ".format(function), "../$(rlocationpath ")
    targets = {target.label: target for target in ctx.attr.data + ctx.attr.weights}
    return ctx.expand_location(text, targets.values()) if "$(" in text else text

def _checked_values(ctx):
    """Checks the attributes that go to the exporter unchanged, and returns them by name."""
    values = {name: getattr(ctx.attr, name) for name in ["allow_narrowing", "factory", "ignore_keys", "methods", "strict"]}
    values["factory_args"] = _with_paths(ctx, ctx.attr.factory_args)
    values["rename_keys"] = ctx.attr.rename_keys.items()
    values |= {"calibration": ctx.attr.calibration or None, "cases": ctx.attr.cases or None, "dims": decode_dims(ctx)}
    values |= {name: json.decode(getattr(ctx.attr, name)) for name in ["inputs", "seed"]}

    inputs = values["inputs"]
    names = {
        "calibration": [ctx.attr.calibration] if ctx.attr.calibration else [],
        "cases": [ctx.attr.cases] if ctx.attr.cases else [],
        "factory": [ctx.attr.factory],
        "inputs": inputs.values() if type(inputs) == "dict" and inputs else [inputs],
        "methods": ctx.attr.methods,
        "metric": [ctx.attr.metric] if ctx.attr.metric else [],
    }
    for attribute, given in names.items():
        for name in given:
            if not is_identifier(name):
                fail("`{}` must hold the plain name of something in the model's code, got {}".format(attribute, repr(name)))
    if type(inputs) == "dict" and ctx.attr.methods and sorted(inputs) != sorted(ctx.attr.methods):
        fail("`inputs` has the keys {}, but `methods` is {}".format(inputs.keys(), ctx.attr.methods))
    if values["seed"] != None and (type(values["seed"]) != "int" or values["seed"] < 0):
        fail("`seed` must be an integer from 0, got {}".format(repr(values["seed"])))
    for attribute in ["allow_narrowing", "ignore_keys", "rename_keys"]:
        if values[attribute] and not ctx.attr.weights:
            fail("`{}` is about the checkpoint, and needs `weights`".format(attribute))
    if not ctx.attr.factory_args.startswith("{"):
        fail("`factory_args` must be a dict of keyword arguments, got {}".format(ctx.attr.factory_args))
    max_drop = json.decode(ctx.attr.max_drop)
    if max_drop != None and (not ctx.attr.metric or type(max_drop) not in ("int", "float") or max_drop < 0):
        fail("`max_drop` must be a number from 0, and needs `metric`; got {}".format(repr(max_drop)))
    return values | {"metric": ctx.attr.metric or None} | ({} if max_drop == None else {"max_drop": max_drop})

def references_fields(ctx, weights):
    """Returns `references` and `references_path` of TorchModelInfo.

    Args:
        ctx: The context of a rule with REFERENCES_ATTRS.
        weights: The checkpoint's files.

    Returns:
        A dict of the two.
    """
    name = json.decode(ctx.attr.references_name)
    if name == None:
        return {"references": None, "references_path": ""}
    if not is_local_file(name) or not name.endswith(".safetensors"):
        fail("`references` must name a .safetensors file in this package, got {}".format(repr(name)))
    if name.removeprefix(":") in [file.owner.name for file in weights if file.owner.package == ctx.label.package]:
        fail("`references` names a file in `weights`, which .update would overwrite")
    return {
        "references": ctx.files.references[0] if ctx.files.references else None,
        "references_path": paths.join(ctx.label.package, name.removeprefix(":")),
    }

def _write_spec(ctx, submodels):
    main = runfiles_path(ctx, _main(ctx))
    repository, _, path = main.partition("/")
    imports = depset(transitive = [dep[PyInfo].imports for dep in ctx.attr.deps]).to_list()
    spec = ctx.actions.declare_file(ctx.label.name + ".model.json")
    ctx.actions.write(spec, json.encode(_checked_values(ctx) | {
        "imports": ["."] + imports + [repository],
        "main": main,
        "module": path.removesuffix(".py").replace("/", "."),
        "runfiles": True,
        "submodels": {name: runfiles_path(ctx, model.spec) for name, model in submodels.items()},
        "weights": [runfiles_path(ctx, file) for file in ctx.files.weights],
    }))
    return spec

def outside_of(sdk_folders, files):
    """Returns the depset `files` without the SDK's folders, which reach an action as tools."""
    folders = [file.path + "/" for folder in sdk_folders for file in folder.files.to_list()]
    return depset([file for file in files.to_list() if not (file.path + "/").startswith(tuple(folders))]) if folders else files

def _sources(ctx, sdk_folders):
    libraries = [library_files(dep) for dep in ctx.attr.deps] + [target[DefaultInfo].default_runfiles.files for target in ctx.attr.data]
    mapping = ctx.attr.repo_mapping and ctx.attr.repo_mapping[DefaultInfo].files_to_run.repo_mapping_manifest
    return outside_of(sdk_folders, depset(ctx.files.srcs + ctx.files.data + ctx.files.weights + ([mapping] if mapping else []), transitive = libraries))

def describe_model(ctx, submodels = {}):
    """Writes the model's spec.

    Args:
        ctx: The context of a rule with MODEL_ATTRS.
        submodels: The TorchModelInfo of each model that the factory takes, by keyword.

    Returns:
        A struct of the fields of TorchModelInfo that are known before the model has run. Its
        `signature` is for the caller to write.
    """
    if ctx.attr.weights and not ctx.files.weights:
        fail("`weights` holds no file")
    inner = submodels.values()
    own_folders = sdk_folders_of(ctx.attr.deps + ctx.attr.data)
    sdk_folders = depset([folder for model in inner for folder in model.sdk_folders], transitive = [own_folders]).to_list()
    sources = depset([model.spec for model in inner], transitive = [_sources(ctx, sdk_folders)] + [model.sources for model in inner])
    return struct(
        dims = decode_dims(ctx),
        listing = write_listing(ctx, sources, sdk_folders),
        metric = ctx.attr.metric,
        pipeline = None,
        sdk_folders = sdk_folders,
        signature = ctx.actions.declare_file(ctx.label.name + ".signature.json"),
        sources = sources,
        spec = _write_spec(ctx, submodels),
        **references_fields(ctx, ctx.files.weights)
    )

def model_info(ctx, model, *, graph = None, weights = None, lines = None, assets = [], reduced_precision = None):
    """Registers the actions that compute references and samples.

    Args:
        ctx: The context of a rule with MODEL_ACTION_ATTRS.
        model: The result of `describe_model`.
        graph: As in TorchModelInfo.
        weights: As in TorchModelInfo.
        lines: As in TorchModelInfo.
        assets: As in TorchModelInfo.
        reduced_precision: The coarsest `precision` or `quantize` of the artifacts that it holds.

    Returns:
        The TorchModelInfo.
    """
    return TorchModelInfo(
        assets = assets,
        calibration = declare_cases(ctx, model, "calibration"),
        examples = declare_cases(ctx, model, "examples"),
        cases = declare_cases(ctx, model, "cases"),
        fresh_references = declare_cases(ctx, model, "references", name = "fresh_references"),
        graph = graph,
        lines = lines,
        update_command = "bazel run {}.update".format(display_label(ctx.label)),
        validation_cases = declare_cases(ctx, model, "validation-cases", ["--reduced-precision", reduced_precision] if reduced_precision else []),
        weights = weights,
        **structs.to_dict(model)
    )

def declare_model(model_rule, name, factory_args = {}, inputs = "get_inputs", dims = {}, seed = None, **kwargs):
    """Encodes the attributes of a model in Python, and declares it with its companion targets.

    Args:
        model_rule: A rule with MODEL_ATTRS.
        name: The target's name.
        factory_args: See torch_model.
        inputs: See torch_model.
        dims: See torch_model.
        seed: See torch_model.
        **kwargs: The attributes that the rule takes as they are.
    """
    has_runfiles = kwargs.get("data") or kwargs.get("deps")
    if has_runfiles:
        common = inherited(kwargs, manual = True) | {"visibility": ["//visibility:private"]}
        repo_mapping(name = name + ".repo_mapping", data = kwargs.get("data"), deps = kwargs.get("deps"), **common)
    declare_with_references(
        model_rule,
        name = name,
        factory_args = repr(factory_args),
        inputs = json.encode(inputs),
        dims = json.encode(dims),
        seed = json.encode(seed),
        repo_mapping = name + ".repo_mapping" if has_runfiles else None,
        **kwargs
    )

def declare_with_references(model_rule, name, references = None, **kwargs):
    """Declares a model's target, with its `.update` and `.test`.

    Args:
        model_rule: A rule with REFERENCES_ATTRS.
        name: The target's name.
        references: See torch_model.
        **kwargs: The attributes that the rule takes as they are.
    """
    model_rule(name = name, references = if_present(references), references_name = json.encode(references), **kwargs)
    update_references(name = name + ".update", model = name, **inherited(kwargs, manual = True))
    if references:
        model_test(name = name + ".test", model = name, **needing_a_runtime(inherited(kwargs)))
