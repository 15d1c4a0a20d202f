"""torch_model"""

load("@bazel_skylib//lib:paths.bzl", "paths")
load("@rules_python//python:py_info.bzl", "PyInfo")
load("//rules:providers.bzl", "TorchModelInfo")
load("//rules/private/sdk:folder.bzl", "find_sdk_folders", "sdk_folders_of")
load(":attributes.bzl", "decode_dims", "display_label", "inherited", "is_identifier")
load(":model_actions.bzl", "MODEL_ACTION_ATTRS", "declare_cases", "declare_samples", "run_model")
load(":model_test.bzl", "model_test")
load(":python.bzl", "library_files")
load(":script.bzl", "runfiles_path")
load(":source_file.bzl", "if_present", "is_local_file")
load(":update_references.bzl", "update_references")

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

def _checked_values(ctx):
    """The attributes that the exporter takes as they are."""
    values = {name: getattr(ctx.attr, name) for name in ["factory", "factory_args", "methods", "strict"]}
    values |= {"calibration": ctx.attr.calibration or None, "cases": ctx.attr.cases or None, "dims": decode_dims(ctx)}
    values |= {name: json.decode(getattr(ctx.attr, name)) for name in ["inputs", "seed"]}

    inputs = values["inputs"]
    names = {
        "calibration": [ctx.attr.calibration] if ctx.attr.calibration else [],
        "cases": [ctx.attr.cases] if ctx.attr.cases else [],
        "factory": [ctx.attr.factory],
        "inputs": inputs.values() if type(inputs) == "dict" and inputs else [inputs],
        "methods": ctx.attr.methods,
    }
    for attribute, given in names.items():
        for name in given:
            if not is_identifier(name):
                fail("`{}` must hold the plain name of something in the model's code, got {}".format(attribute, repr(name)))
    if type(inputs) == "dict" and ctx.attr.methods and sorted(inputs) != sorted(ctx.attr.methods):
        fail("`inputs` has the keys {}, but `methods` is {}".format(inputs.keys(), ctx.attr.methods))
    if values["seed"] != None and (type(values["seed"]) != "int" or values["seed"] < 0):
        fail("`seed` must be an integer from 0, got {}".format(repr(values["seed"])))
    if not ctx.attr.factory_args.startswith("{"):
        fail("`factory_args` must be a dict of keyword arguments, got {}".format(ctx.attr.factory_args))
    return values

def _references_path(ctx):
    name = json.decode(ctx.attr.references_name)
    if name == None:
        return ""
    if not is_local_file(name) or not name.endswith(".safetensors"):
        fail("`references` must name a .safetensors file in this package, got {}".format(repr(name)))
    if name.removeprefix(":") in [file.owner.name for file in ctx.files.weights if file.owner.package == ctx.label.package]:
        fail("`references` names a file in `weights`, which .update would overwrite")
    return paths.join(ctx.label.package, name.removeprefix(":"))

def _write_spec(ctx):
    main = runfiles_path(ctx, _main(ctx))
    repository, _, path = main.partition("/")
    imports = depset(transitive = [dep[PyInfo].imports for dep in ctx.attr.deps]).to_list()
    spec = ctx.actions.declare_file(ctx.label.name + ".model.json")
    ctx.actions.write(spec, json.encode(_checked_values(ctx) | {
        "imports": ["."] + imports + [repository],
        "main": main,
        "module": path.removesuffix(".py").replace("/", "."),
        "runfiles": True,
        "weights": [runfiles_path(ctx, file) for file in ctx.files.weights],
    }))
    return spec

def _sources(ctx, sdk_folders):
    everything = depset(
        ctx.files.srcs + ctx.files.data + ctx.files.weights,
        transitive = [library_files(dep) for dep in ctx.attr.deps] +
                     [target[DefaultInfo].default_runfiles.files for target in ctx.attr.data],
    )
    in_folders = {file: True for folder in sdk_folders for file in folder.files.to_list()}
    return depset([file for file in everything.to_list() if file not in in_folders]) if in_folders else everything

def _torch_model_impl(ctx):
    if ctx.attr.weights and not ctx.files.weights:
        fail("`weights` holds no file")
    graph, weights, signature, fresh_references = [
        ctx.actions.declare_file(ctx.label.name + suffix)
        for suffix in [".graph.json", ".captured.safetensors", ".signature.json", ".fresh_references.safetensors"]
    ]
    sdk_folders = sdk_folders_of(ctx.attr.deps + ctx.attr.data).to_list()
    model = dict(
        references = ctx.files.references[0] if ctx.files.references else None,
        references_path = _references_path(ctx),
        sdk_folders = sdk_folders,
        signature = signature,
        sources = _sources(ctx, sdk_folders),
        spec = _write_spec(ctx),
    )
    run_model(
        ctx,
        struct(**model),
        command = "capture",
        args = [ctx.actions.args().add("--graph", graph).add("--weights", weights).add("--signature", signature)],
        outputs = [graph, weights, signature],
        mnemonic = "TorchCapture",
        progress_message = "Capturing %{label}",
    )
    run_model(
        ctx,
        struct(**model),
        command = "references",
        args = [ctx.actions.args().add("--signature", signature).add("--output", fresh_references)],
        inputs = [signature],
        outputs = [fresh_references],
        mnemonic = "TorchReference",
        progress_message = "Computing references for %{label}",
    )
    return [
        DefaultInfo(files = depset([graph, weights, signature])),
        TorchModelInfo(
            calibration = declare_samples(ctx, struct(**model), "calibration"),
            examples = declare_samples(ctx, struct(**model), "examples"),
            cases = declare_cases(ctx, struct(**model)),
            dims = decode_dims(ctx),
            fresh_references = fresh_references,
            graph = graph,
            update_command = "bazel run {}.update".format(display_label(ctx.label)),
            weights = weights,
            **model
        ),
    ]

_torch_model = rule(
    implementation = _torch_model_impl,
    attrs = MODEL_ACTION_ATTRS | {
        "calibration": attr.string(),
        "cases": attr.string(),
        "data": attr.label_list(allow_files = True, aspects = [find_sdk_folders]),
        "deps": attr.label_list(providers = [PyInfo], aspects = [find_sdk_folders]),
        "dims": attr.string(),
        "factory": attr.string(mandatory = True),
        "factory_args": attr.string(),
        "inputs": attr.string(),
        "main": attr.label(allow_single_file = [".py"]),
        "methods": attr.string_list(),
        "references": attr.label_list(allow_files = True),
        "references_name": attr.string(),
        "seed": attr.string(),
        "srcs": attr.label_list(allow_files = [".py"], allow_empty = False, mandatory = True),
        "strict": attr.bool(),
        "weights": attr.label_list(allow_files = True),
    },
    provides = [TorchModelInfo],
)

def torch_model(
        name,
        srcs,
        factory,
        main = None,
        deps = [],
        data = [],
        factory_args = {},
        inputs = "get_inputs",
        dims = {},
        methods = [],
        weights = [],
        seed = None,
        references = None,
        cases = None,
        calibration = None,
        strict = False,
        **kwargs):
    """Declares a PyTorch model, and captures it once for all back ends.

    `bazel run :<name>.update` writes `references`. If that is set, `:<name>.test` checks eager
    PyTorch against it.

    Args:
        name: The target's name.
        srcs: The model's Python files.
        factory: The class or function in `main` that makes the `nn.Module`.
        main: The file to import. By default the only one in `srcs`, or else `<name>.py`.
        deps: Any `py_library` targets that the code imports. torch, numpy and safetensors are always there.
        data: Files that the code reads. They lie where they would in a `py_binary`'s runfiles.
        factory_args: Keyword arguments for `factory`: numbers, strings, None, lists, tuples and dicts.
        inputs: The function in `main`, or method of the model, that makes example inputs; or a dict of them by method.
        dims: The sizes that may vary, each `(min, max)`, `(min, typical, max)` or one size. The default `typical` is the geometric mean.
        methods: What to export. By default `get_methods_to_export()` if the model has it, else `forward`.
        weights: The checkpoint's files.
        seed: Accepts random initial values, made from this seed.
        references: The `.safetensors` file in this package that holds inputs and eager outputs. It need not exist yet.
        cases: A function that yields `(name, [(method, inputs), ...])`: more cases to store and test.
        calibration: A function that yields data to quantize on: inputs, or lists of `(method, inputs)`.
        strict: Whether to trace with TorchDynamo, as in `torch.export`.
        **kwargs: Common attributes, such as `visibility` and `tags`.
    """
    _torch_model(
        name = name,
        srcs = srcs,
        factory = factory,
        main = main,
        deps = deps,
        data = data,
        factory_args = repr(factory_args),
        inputs = json.encode(inputs),
        dims = json.encode(dims),
        methods = methods,
        weights = weights,
        seed = json.encode(seed),
        references = if_present(references),
        references_name = json.encode(references),
        cases = cases,
        calibration = calibration,
        strict = strict,
        **kwargs
    )
    update_references(name = name + ".update", model = name, **inherited(kwargs, manual = True))
    if references:
        model_test(name = name + ".test", model = name, **inherited(kwargs))
