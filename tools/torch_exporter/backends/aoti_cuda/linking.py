"""The weights are in the package already. This adds the initial state."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch

from torch_artifacts.signature import Signature
from torch_exporter.backends import Linked
from torch_exporter.backends.aoti_cuda.layout import OPERATORS, PACKAGE, model_name
from torch_exporter.capture.files import Weights


def link(code: Path, signature: Signature, weights: Weights, outputs: Sequence[Path]) -> Linked:
    package, state_file = outputs
    shutil.copyfile(code / PACKAGE, package)
    safetensors.torch.save_file({x.name: weights[x.name] for x in signature.state}, state_file)
    models = {name: model_name(index) for index, name in enumerate(signature.methods)}
    calls = {}
    for name, method in signature.methods.items():
        arguments = [*(f"state[{x!r}]" for x in method.state), *(x.name for x in method.inputs)]
        calls[name] = (
            f"{', '.join(spec.name for spec in method.outputs)} = torch._inductor.package."
            f"load_package(path, {models[name]!r})({', '.join(arguments)})"
        ) + (f"  # It updates `state`, which starts as {state_file.name}." if method.state else "")
    details = {"models": models, "operators": json.loads((code / OPERATORS).read_bytes())}
    return Linked("aoti_cuda", {"torch": str(torch.__version__)}, calls, details)
