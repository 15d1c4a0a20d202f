"""Saves TorchScript reproducibly."""

import io
import zipfile
from pathlib import Path

import torch


def save(module: torch.jit.ScriptModule, path: Path) -> None:
    """Saves the module without its debug records, which hold the paths of source files."""
    stored = io.BytesIO()
    torch.jit.save(module, stored)
    with zipfile.ZipFile(stored) as source, zipfile.ZipFile(path, "w") as archive:
        for name in source.namelist():
            if not name.endswith((".debug_pkl", "serialization_id")):
                archive.writestr(zipfile.ZipInfo(name), source.read(name))
