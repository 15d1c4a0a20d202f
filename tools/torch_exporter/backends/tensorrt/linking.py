"""Copies the artifact, which already holds the weights, and writes the initial state."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from torch_artifacts.signature import Signature
from torch_exporter.backends import Linked
from torch_exporter.backends.link_helpers import call_text, initial_state
from torch_exporter.capture.files import Weights

# The files that compiling leaves. DETAILS holds the versions, so linking need not import TensorRT.
ARTIFACT, DETAILS = "artifact", "details.json"


def link(code: Path, signature: Signature, weights: Weights, outputs: Sequence[Path]) -> Linked:
    artifact, state_file = outputs
    shutil.copyfile(code / ARTIFACT, artifact)
    state_file.write_bytes(initial_state(signature, weights))
    compiled = json.loads((code / DETAILS).read_bytes())
    calls = {}
    for name, entry in compiled["details"]["methods"].items():
        method, flags = signature.methods[name], name in compiled["details"]["flags_bad_index"]
        arguments, results = call_text(method, returns_state=True, flags_bad_index=flags)
        if "module" in entry:
            module = f"torch.jit.load(path, map_location='cuda').{entry['module']}"
            calls[name] = f"import torch_tensorrt; [{results}] = {module}([{arguments}])"
        else:
            calls[name] = (
                "tensorrt.Runtime(logger).deserialize_cuda_engine(plan)"
                f"  # Its tensors are row-major. It takes {arguments}, and gives {results}."
            )
    versions = compiled["versions"] | {"torch": str(torch.__version__)}
    return Linked("tensorrt", versions, calls, compiled["details"], roles=("code", "state"))
