"""Registers the actions that run the user's code."""

load("//rules/private:exporter.bzl", "exporter_attrs", "run_exporter")
load("//rules/private:python.bzl", "FIRST_ON_PATH")

MODEL_ACTION_ATTRS = exporter_attrs(_exporter = "model_exporter")

_CUDA = Label("@torch_sdk_wheels_cuda//:folder").workspace_name
_IN_EVERY_EXPORTER = [Label("@torch_sdk_wheels_{}//:folder".format(group)).workspace_name for group in ["numpy", "torch"]]

def _staging_line(file):
    return "{}\t{}".format(file.short_path, file.path)

def _places(folder, file):
    """Returns where an action finds a file of an SDK folder. The second is for Bazel 7 on a remote worker."""
    return [folder.tool.executable.path + ".runfiles/" + file.short_path.removeprefix("../"), file.path]

def _folder_staging_lines(folder):
    return ["\t".join([file.short_path] + _places(folder, file)) for file in folder.files.to_list() if file.is_source]

def _whole_torch_env(sdk_folders):
    """Makes the exporter import the torch with CUDA, if the model depends on it."""
    folders = [folder for folder in sdk_folders if folder.tool.executable.owner.workspace_name == _CUDA]
    places = [place for folder in folders for file in folder.files.to_list() if file.basename == "root" for place in _places(folder, file)]
    return {FIRST_ON_PATH: ":".join(places) + ":"} if places else {}

def _model_resources(_os, _input_count):
    return {"cpu": 1, "memory": 2048}

def _other_than_torch(sdk_folders):
    """Returns the folders without torch's and NumPy's, which every exporter has already."""
    return [folder for folder in sdk_folders if folder.tool.executable.owner.workspace_name not in _IN_EVERY_EXPORTER]

def write_listing(ctx, sources, sdk_folders, suffix = ".files.txt"):
    """Writes the file that tells the exporter where a model's files lie, and where they belong.

    Args:
        ctx: The rule's context.
        sources: As in TorchModelInfo.
        sdk_folders: As in TorchModelInfo.
        suffix: What follows the target's name in the file's name.

    Returns:
        The file.
    """
    lines = ctx.actions.args().set_param_file_format("multiline")
    lines.add_all(sources, map_each = _staging_line, format_each = ctx.workspace_name + "/%s", expand_directories = False)
    lines.add_all(_other_than_torch(sdk_folders), map_each = _folder_staging_lines, format_each = ctx.workspace_name + "/%s")
    listing = ctx.actions.declare_file(ctx.label.name + suffix)
    ctx.actions.write(listing, lines)
    return listing

def run_model(ctx, model, *, args, inputs = [], exporter = None, resource_set = _model_resources, env = {}, **kwargs):
    """Runs an exporter command on a model.

    The model's files are inputs and not part of the tool, so that one exporter serves all models.

    Args:
        ctx: The context of a rule with MODEL_ACTION_ATTRS.
        model: A struct with TorchModelInfo's spec, listing, sources and sdk_folders.
        args: A list of the command's own arguments.
        inputs: A list of more inputs.
        exporter: Another exporter program, in place of the one that captures models.
        resource_set: The function that gives its CPUs and memory.
        env: More environment variables.
        **kwargs: Passed to run_exporter.
    """
    run_exporter(
        ctx,
        exporter = exporter or ctx.attr._exporter[DefaultInfo].files_to_run,
        tools = [folder.tool for folder in _other_than_torch(model.sdk_folders)],
        args = args + ["--model", model.spec, "--files", model.listing],
        inputs = depset([model.spec, model.listing] + inputs, transitive = [model.sources]),
        resource_set = resource_set,
        env = env | _whole_torch_env(model.sdk_folders),
        **kwargs
    )

def run_maybe_with_model(ctx, model, **kwargs):
    """Calls `run_model`, or `run_exporter` if `model` is None."""
    if model:
        run_model(ctx, model, **kwargs)
    else:
        run_exporter(ctx, **kwargs)

def declare_cases(ctx, model, command, args = [], name = None):
    """Declares a file of cases, which eager PyTorch computes.

    Args:
        ctx: The context of a rule with MODEL_ACTION_ATTRS.
        model: A struct with TorchModelInfo's fields that `run_model` and this read.
        command: "cases" for tests, or "references", "examples", "calibration" or "validation-cases".
        args: More arguments for the command, such as an artifact's --dims and --methods.
        name: What the file's name says it holds. By default `command`.

    Returns:
        The file.
    """
    output = ctx.actions.declare_file("{}.{}.safetensors".format(ctx.label.name, name or command))
    reads_references = command == "cases" and model.references_path

    # A missing file of references is for the tests to report, with the command that writes it.
    args = args + (["--references", model.references or model.references_path] if reads_references else [])
    run_model(
        ctx,
        model,
        command = command,
        args = args + ["--signature", model.signature, "--output", output],
        inputs = [model.signature] + ([model.references] if reads_references and model.references else []),
        outputs = [output],
        mnemonic = "TorchReference",
        progress_message = "Computing " + command.replace("-", " ") + " for %{label}",
    )
    return output
