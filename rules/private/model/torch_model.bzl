"""The rule `torch_model`, which declares a model and captures its graph."""

load("//rules:providers.bzl", "TorchModelInfo")
load(":actions.bzl", "run_model")
load(":declaration.bzl", "MODEL_ATTRS", "declare_model", "describe_model", "model_info")

def _assets(ctx):
    by_name = {}
    for file in ctx.files.assets:
        other = by_name.setdefault(file.basename, file)
        if other != file:
            fail("`assets` has two files named {}: {} and {}. Rename one".format(file.basename, other.short_path, file.short_path))
        if file.is_directory:
            fail("`assets` must list files, but {} is a folder".format(file.short_path))
    return by_name.values()

def capture(ctx, model, assets):
    """Registers the capture action, and those that compute references.

    Args:
        ctx: The context of a rule with MODEL_ACTION_ATTRS.
        model: A struct such as `describe_model` returns.
        assets: As in TorchModelInfo.

    Returns:
        The rule's providers.
    """
    graph, weights, lines = [ctx.actions.declare_file(ctx.label.name + suffix) for suffix in [".graph.json", ".captured.safetensors", ".lines.json"]]
    run_model(
        ctx,
        model,
        command = "capture",
        args = ["--graph", graph, "--weights", weights, "--signature", model.signature, "--lines", lines],
        outputs = [graph, weights, model.signature, lines],
        mnemonic = "TorchCapture",
        progress_message = "Capturing %{label}",
    )
    info = model_info(ctx, model, graph = graph, weights = weights, lines = lines, assets = assets)
    return [DefaultInfo(files = depset([graph, weights, model.signature])), OutputGroupInfo(cases = depset([info.cases])), info]

def _torch_model_impl(ctx):
    return capture(ctx, describe_model(ctx), _assets(ctx))

_torch_model = rule(
    implementation = _torch_model_impl,
    attrs = MODEL_ATTRS | {"assets": attr.label_list(allow_files = True)},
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
        rename_keys = {},
        ignore_keys = [],
        allow_narrowing = False,
        assets = [],
        metric = None,
        max_drop = None,
        **kwargs):
    """Declares a PyTorch model, and captures it once for all back ends.

    `bazel run :<name>.update` writes the file `references`. If that attribute is set, `:<name>.test`
    checks eager PyTorch against the file. The output group `cases` holds every case that artifact
    tests replay, for use with `torch-artifacts verify --references`.

    Args:
        name: The target's name.
        srcs: The model's Python files.
        factory: The class or function in `main` that makes the `nn.Module`. The checkpoint is loaded into that module, and then `eval()` is called.
        main: The file to import. By default the only one in `srcs`, or else `<name>.py`.
        deps: Any `py_library` targets that the code imports. torch, numpy and safetensors are always there.
        data: Files that [the code reads](../how-to/declare-a-model.md#read-other-files). They are where they would be in a `py_binary`'s runfiles.
        factory_args: Keyword arguments for `factory`: numbers, strings, None, lists, tuples and dicts. In a string, `$(rootpath label)` becomes the path of a file in `data`.
        inputs: The function in `main`, or method of the model, that makes example inputs; or a dict of them by method.
        dims: The sizes that may vary, each `(min, max)`, `(min, typical, max)` or one size. The default `typical` is the geometric mean.
        methods: The methods to export. By default `get_methods_to_export()` if the model has it, else `forward`.
        weights: The checkpoint's files.
        seed: The seed for weights that no checkpoint gives. Without it, random weights are an error.
        references: The `.safetensors` file in this package that holds inputs and eager outputs. It need not exist yet.
        cases: A function that yields more cases to store and test, each as `(name, [(method, inputs), ...])`.
        calibration: A function that yields calibration data for quantization: inputs, or lists of `(method, inputs)`.
        strict: Whether to trace with TorchDynamo, as in `torch.export`.
        rename_keys: Replacements for dotted parts of the checkpoint's keys, applied in order, such as `{"attention.query": "q_proj"}`. `{"model": ""}` drops a part.
        ignore_keys: Patterns, such as `head.*`, of keys that may be missing, extra or of another shape. Keys that fit still load. Without `seed`, the exported methods must not use one that was left out.
        allow_narrowing: Whether the checkpoint's floats may be rounded to the model's narrower dtype. A value that would overflow still fails.
        assets: Files that a service needs with the model, such as a tokenizer or labels. Each artifact holds copies in `<name>.assets/`, and [loading reads them](runtime.md#assets).
        metric: A function that [scores a model on your data](../how-to/precision.md#judge-it-by-your-task), where higher is better. `py_artifact_test` and `artifact_report` apply it to eager PyTorch and to the artifact.
        max_drop: How far below eager PyTorch's score an artifact's may be. The default is 0.01.
        **kwargs: Common attributes, such as `visibility` and `tags`.
    """
    declare_model(
        _torch_model,
        name = name,
        srcs = srcs,
        factory = factory,
        main = main,
        deps = deps,
        data = data,
        factory_args = factory_args,
        inputs = inputs,
        dims = dims,
        methods = methods,
        weights = weights,
        seed = seed,
        references = references,
        cases = cases,
        calibration = calibration,
        strict = strict,
        rename_keys = rename_keys,
        ignore_keys = ignore_keys,
        allow_narrowing = allow_narrowing,
        assets = assets,
        metric = metric,
        max_drop = json.encode(max_drop),
        **kwargs
    )
