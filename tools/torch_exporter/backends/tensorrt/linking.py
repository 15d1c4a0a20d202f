"""The weights are in the engines already. This adds the initial state."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch

from torch_artifacts.signature import Signature
from torch_exporter.backends import Linked
from torch_exporter.backends.tensorrt.layout import ARTIFACT, DETAILS
from torch_exporter.capture.files import Weights


def link(code: Path, signature: Signature, weights: Weights, outputs: Sequence[Path]) -> Linked:
    artifact, state_file = outputs
    shutil.copyfile(code / ARTIFACT, artifact)
    safetensors.torch.save_file({x.name: weights[x.name] for x in signature.state}, state_file)
    built = json.loads((code / DETAILS).read_bytes())
    calls = {}
    for name, entry in built["details"]["methods"].items():
        method = signature.methods[name]
        state = [f"state[{piece!r}]" for piece in method.state]
        taken = ", ".join([*state, *(spec.name for spec in method.inputs)])
        flag = ["has_bad_index"] if name in built["details"]["flags_bad_index"] else []
        given = ", ".join([*(spec.name for spec in method.outputs), *state, *flag])
        if "module" in entry:
            loaded = "torch.jit.load(path, map_location='cuda')"
            calls[name] = (
                f"import torch_tensorrt; [{given}] = {loaded}.{entry['module']}([{taken}])"
            )
        else:
            calls[name] = (
                "tensorrt.Runtime(logger).deserialize_cuda_engine(plan)"
                f"  # Its tensors are row-major. It takes {taken}, and gives {given}."
            )
    versions = built["versions"] | {"torch": str(torch.__version__)}
    return Linked("tensorrt", versions, calls, built["details"])
