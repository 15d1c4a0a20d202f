"""Writes the archive of a flattened model: its source, its tensors and example inputs."""

import json
import shutil
import sys
import types
from collections.abc import Sequence
from pathlib import Path

import torch

from torch_artifacts.signature import MethodSignature, Signature
from torch_artifacts.tensors import in_layout
from torch_artifacts.testing.cases import CaseFile
from torch_exporter.backends import Linked
from torch_exporter.backends.package.streaming import StreamingExporter
from torch_exporter.capture.files import Weights

# The files that compiling leaves for linking.
SOURCE = "flattened.py"
DETAILS = "details.json"  # It has the weight or state behind each attribute of the module.
EXAMPLES = "examples.safetensors"
PRESERVED = "preserved.pt"  # With `preserve_structure`, the only file: the finished archive.

_MODULE = "flattened_model"
_LOAD = "torch.package.PackageImporter(path).load_pickle('model', 'model.pkl')"


def link(code: Path, signature: Signature, weights: Weights, outputs: Sequence[Path]) -> Linked:
    preserved = (code / PRESERVED).exists()
    if preserved:
        shutil.copyfile(code / PRESERVED, outputs[0])
        state, needs_recovery = [spec.name for spec in signature.state], True
    else:
        state = _write_flattened(code, signature, weights, outputs[0])
        needs_recovery = json.loads((code / DETAILS).read_bytes())["needs_recovery"]
    calls = {name: _stock_call(each, preserved) for name, each in signature.methods.items()}
    details = {"preserve_structure": preserved, "state": state, "needs_recovery": needs_recovery}
    return Linked("torch_package", {"torch": str(torch.__version__)}, calls, details)


def _write_flattened(code: Path, signature: Signature, weights: Weights, output: Path) -> list[str]:
    """Writes the archive, and returns the names of the attributes that hold state."""
    text = (code / SOURCE).read_text(encoding="utf-8")
    # Pickling finds a class by the name of its module.
    module = sys.modules[_MODULE] = types.ModuleType(_MODULE)
    exec(text, vars(module))
    examples = {}
    for call in (call for case in CaseFile.read(code / EXAMPLES).cases for call in case.calls):
        assert call.inputs is not None
        inputs = map(in_layout, signature.methods[call.method].inputs, call.inputs.values())
        examples[call.method] = tuple(inputs), dict[str, object]()

    # Given a path, the exporter would write the file's name into the archive.
    with output.open("wb") as stream, StreamingExporter(stream, weights) as exporter:
        tensors = {
            kind: {key: exporter.placeholder(**each) for key, each in attributes.items()}
            for kind, attributes in json.loads((code / DETAILS).read_bytes())["tensors"].items()
        }
        exporter.save_source_string(_MODULE, text)
        exporter.save_pickle("model", "model.pkl", module.Model(**tensors).eval())
        exporter.save_pickle("model", "example_inputs.pkl", examples)
    assert not exporter.unwritten, "the archive would hold weights that were never filled in"
    return list(tensors["state"])


def _stock_call(method: MethodSignature, preserved: bool) -> str:
    if preserved:
        keywords = ", ".join(f"{each.name}=..." for each in method.parameters)
        return f"{_LOAD}.{method.name}({keywords})"
    outputs = ", ".join(spec.name for spec in method.outputs)
    inputs = ", ".join(spec.name for spec in method.inputs)
    return f"{outputs} = {_LOAD}.{method.name}({inputs})"
