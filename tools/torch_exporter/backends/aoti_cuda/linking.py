"""Copies the package, which already holds the weights, and writes the initial state."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from torch_artifacts.signature import Signature
from torch_exporter.backends import Linked
from torch_exporter.backends.link_helpers import call_text, initial_state
from torch_exporter.capture.files import Weights

# The files that compiling leaves for linking.
DETAILS, PACKAGE = "details.json", "package.pt2"


def link(code: Path, signature: Signature, weights: Weights, outputs: Sequence[Path]) -> Linked:
    package, state_file = outputs
    shutil.copyfile(code / PACKAGE, package)
    state_file.write_bytes(initial_state(signature, weights))
    models = {name: model_name(index) for index, name in enumerate(signature.methods)}
    details = {"models": models, **json.loads((code / DETAILS).read_bytes())}
    calls = {}
    for name, method in signature.methods.items():
        arguments, results = call_text(method, flags_bad_index=name in details["flags_bad_index"])
        loader = f"torch._inductor.package.load_package(path, {models[name]!r})"
        note = f"  # It updates `state`, which starts as {state_file.name}." if method.state else ""
        calls[name] = f"{results} = {loader}({arguments}){note}"
    versions = {"torch": str(torch.__version__)}
    return Linked("aoti_cuda", versions, calls, details, roles=("code", "state"))


def model_name(index: int) -> str:
    """Returns a method's name in the archive. The stock loader matches names by prefix."""
    return f"method{index}_" if index else "model"
