"""Puts the methods and the initial state into one zip file."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch

from torch_artifacts.signature import Signature
from torch_exporter.backends import Linked
from torch_exporter.backends.link_helpers import initial_state
from torch_exporter.capture.files import Weights


def link(code: Path, signature: Signature, weights: Weights, outputs: Sequence[Path]) -> Linked:
    contents = {name: (code / f"{name}.pt2").read_bytes() for name in signature.methods}
    contents["state.safetensors"] = initial_state(signature, weights)
    with zipfile.ZipFile(outputs[0], "w") as archive:
        for name, content in contents.items():
            archive.writestr(zipfile.ZipInfo(name), content)  # A ZipInfo has a fixed date.
    how_to_load = {
        name: f"torch.export.load(zipfile.ZipFile(path).open({name!r})).module()"
        for name in signature.methods
    }
    return Linked("exported", {"torch": str(torch.__version__)}, how_to_load, details={})
