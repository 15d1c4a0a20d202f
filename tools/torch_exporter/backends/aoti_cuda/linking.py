"""The weights are in the package already. This adds the initial state."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch

from torch_artifacts.signature import Signature
from torch_exporter.backends import Linked
from torch_exporter.backends.aoti_cuda.layout import DETAILS, PACKAGE, model_name
from torch_exporter.capture.files import Weights


def link(code: Path, signature: Signature, weights: Weights, outputs: Sequence[Path]) -> Linked:
    package, state_file = outputs
    shutil.copyfile(code / PACKAGE, package)
    safetensors.torch.save_file({x.name: weights[x.name] for x in signature.state}, state_file)
    models = {name: model_name(index) for index, name in enumerate(signature.methods)}
    details = {"models": models, **json.loads((code / DETAILS).read_bytes())}
    calls = {}
    for name, method in signature.methods.items():
        arguments = [*(f"state[{x!r}]" for x in method.state), *(x.name for x in method.inputs)]
        results = [spec.name for spec in method.outputs]
        results += ["has_bad_index"] if name in details["flags_bad_index"] else []
        calls[name] = (
            f"{', '.join(results)} = torch._inductor.package."
            f"load_package(path, {models[name]!r})({', '.join(arguments)})"
        ) + (f"  # It updates `state`, which starts as {state_file.name}." if method.state else "")
    return Linked("aoti_cuda", {"torch": str(torch.__version__)}, calls, details)
