"""Runs AOTInductor packages on a GPU.

This uses `torch._C._aoti`, which is private. The public loader starts the C++ compiler.
"""

from pathlib import Path
from typing import Any

import torch

from torch_artifacts import preflight
from torch_artifacts.backends import Session, gpu_state
from torch_artifacts.backends.recovery import recoverable
from torch_artifacts.manifest import Manifest

_Loader: Any = torch._C._aoti.AOTIModelPackageLoader


class _Program(gpu_state.Program):
    def new_session(self) -> Session:
        return recoverable(super().new_session(), self.signature)


def load(manifest: Manifest, folder: Path, threads: int | None) -> gpu_state.Program:
    preflight.check_version(manifest, "torch", torch.__version__)
    package = str(folder / manifest.files[0].name)
    index = torch.cuda.current_device() if manifest.target.device == "cuda" else -1
    functions = {
        # Not single-threaded, and with one runner.
        method: _Loader(package, model, False, 1, index).run
        for method, model in manifest.details["models"].items()
    }
    return _Program(manifest, folder, functions)
