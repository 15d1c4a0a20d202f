"""The providers through which the rules hand models and artifacts to each other."""

TorchModelInfo = provider(
    doc = "A captured model, which any back end can compile.",
    fields = {
        "assets": "list of File: what each artifact carries along, such as a tokenizer.",
        "calibration": "File: the calibration inputs for quantization.",
        "cases": "File: the stored cases and those computed in this build, for tests.",
        "dims": "dict of str to [min, typical, max]: the sizes that may vary. None for a huggingface_model, whose sizes are known only once it is built.",
        "examples": "File: inputs for one call of each method, at the typical sizes.",
        "fresh_references": "File: what `.update` copies into the source tree.",
        "graph": "File: the graph. It holds no weights or paths, so few edits change it. A torchscript_module has none.",
        "lines": "File: the source lines of the graph's operators, for error messages. A torchscript_module has none.",
        "listing": "File: maps each file in `sources` to its path in the model's folder.",
        "metric": "str: the name of the function that scores the model; empty if there is none.",
        "pipeline": "Target or None: for a huggingface_model, the Python libraries that `torch_artifacts.pipeline` needs.",
        "references": "File or None: the committed references, if they exist.",
        "references_path": "str: where they belong in their repository; empty if none are named.",
        "sdk_folders": "list of struct: the SDK's wheels among its deps, as `files` and a `tool` that has them as runfiles.",
        "signature": "File: the names, dtypes, shapes and pytree structure of each method's tensors.",
        "sources": "depset of File: all else that running the model needs: code, data and checkpoint.",
        "spec": "File: the model's attributes, as the exporter reads them.",
        "update_command": "str: the command that writes the references.",
        "validation_cases": "File: the few small cases that the build checks an artifact on.",
        "weights": "File: the parameters, buffers and constants, as safetensors.",
    },
)

TorchArtifactInfo = provider(
    doc = "A compiled model, with all that is needed to load and test it.",
    fields = {
        "artifact": "File: the main file, such as the `.pt2` or the `.so`.",
        "backend": "str: the back end's name, as in the manifest.",
        "cases": "File: the model's cases that this artifact can take, for tests.",
        "cc_runtime": "CcInfo or None: the C++ runtime, built by the SDK's compiler.",
        "cc_test_runner": "Target or None: the program that checks an artifact from C++.",
        "device": "str: `cpu` or `cuda`.",
        "files": "depset of File: the manifest and all that it lists. They are in the manifest's folder, or below it.",
        "manifest": "File: `<name>.manifest.json`.",
        "model": "TorchModelInfo: what it was built from.",
        "py_backend": "list of Target: the back end's compiler and all of its wheels, which profiling needs. Each has PyInfo.",
        "py_runtime": "list of Target: the Python runtime, and all else that loading needs. Each has PyInfo.",
        "py_test_runner": "Target: the Python library that checks an artifact. It has PyInfo.",
        "update_command": "str: the command that writes the model's references.",
    },
)
