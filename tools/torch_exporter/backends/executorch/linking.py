"""Copies the compiled files, which already hold the weights."""

import json
import shutil
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import torch

from torch_artifacts.signature import Signature
from torch_exporter.backends import Linked
from torch_exporter.backends.link_helpers import call_text
from torch_exporter.capture.files import Weights

# The files that compiling leaves for linking.
PROGRAM, WEIGHTS, DETAILS = "program.pte", "weights.ptd", "details.json"


def link(code: Path, signature: Signature, weights: Weights, outputs: Sequence[Path]) -> Linked:
    for name, output in zip((PROGRAM, WEIGHTS), outputs, strict=False):
        shutil.copyfile(code / name, output)
    details = json.loads((code / DETAILS).read_bytes())
    data = f", data_path={outputs[1].name!r}" if len(outputs) > 1 else ""
    program = f"executorch.runtime.Runtime.get().load_program(path{data})"
    note = f"  # The method {details['initial_state']!r} gives the first `state`."
    calls = {}
    for name, method in signature.methods.items():
        arguments, results = call_text(method, returns_state=True)
        call = f"[{results}] = {program}.load_method({name!r}).execute([{arguments}])"
        calls[name] = call + note if method.state else call
    versions = {"executorch": version("executorch"), "torch": str(torch.__version__)}
    return Linked("executorch", versions, calls, details)
