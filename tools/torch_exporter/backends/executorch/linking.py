"""Copies the compiled files, which already hold the weights."""

import importlib.metadata
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from torch_artifacts.signature import MethodSignature, Signature
from torch_exporter.backends import Linked
from torch_exporter.backends.executorch.code_files import DETAILS, PROGRAM, WEIGHTS
from torch_exporter.backends.link_helpers import call_text
from torch_exporter.capture.files import Weights


def link(code: Path, signature: Signature, weights: Weights, outputs: Sequence[Path]) -> Linked:
    for name, output in zip((PROGRAM, WEIGHTS), outputs, strict=False):
        shutil.copyfile(code / name, output)
    details = json.loads((code / DETAILS).read_bytes())
    data = f", data_path={outputs[1].name!r}" if len(outputs) > 1 else ""
    program = f"executorch.runtime.Runtime.get().load_program(path{data})"
    return Linked(
        backend="executorch",
        versions={
            "executorch": importlib.metadata.version("executorch"),
            "torch": str(torch.__version__),
        },
        stock_loader={
            name: _stock_call(program, method, details["initial_state"])
            for name, method in signature.methods.items()
        },
        details=details,
    )


def _stock_call(program: str, method: MethodSignature, initial_state: str | None) -> str:
    arguments, results = call_text(method, returns_state=True)
    call = f"[{results}] = {program}.load_method({method.name!r}).execute([{arguments}])"
    note = f"  # The method {initial_state!r} gives the first `state`."
    return call + note if method.state else call
