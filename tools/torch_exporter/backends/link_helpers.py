"""Helpers for back ends' `linking` modules."""

import safetensors.torch

from torch_artifacts.signature import MethodSignature, Signature
from torch_exporter.capture.files import Weights


def initial_state(signature: Signature, weights: Weights) -> bytes:
    """Returns the initial state as the contents of a safetensors file."""
    return safetensors.torch.save({spec.name: weights[spec.name] for spec in signature.state})


def call_text(
    method: MethodSignature, *, returns_state: bool = False, flags_bad_index: bool = False
) -> tuple[str, str]:
    """Returns a call's arguments and its results as Python source, for `Linked.stock_loader`."""
    state = [f"state[{name!r}]" for name in method.state]
    results = [spec.name for spec in method.outputs]
    results += state if returns_state else []
    results += ["has_bad_index"] if flags_bad_index else []
    return ", ".join(state + [spec.name for spec in method.inputs]), ", ".join(results)
