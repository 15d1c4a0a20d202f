"""Runs AOTInductor packages on a GPU.

This uses `torch._C._aoti`, which is private. The public loader starts the C++ compiler.
"""

from typing import Any

import torch

from torch_artifacts import preflight
from torch_artifacts.backends import LoadRequest, libtorch_gpu

_Loader: Any = torch._C._aoti.AOTIModelPackageLoader


class _Program(libtorch_gpu.Program):
    needs_recovery = True


def load(request: LoadRequest) -> libtorch_gpu.Program:
    manifest = request.manifest
    preflight.check_version(manifest, "torch", torch.__version__)
    package = str(request.path("code"))
    index = torch.cuda.current_device() if manifest.target.device == "cuda" else -1
    functions = {
        # The last arguments are run_single_threaded, num_runners and device_index.
        method: _Loader(package, model, False, 1, index).run
        for method, model in manifest.details["models"].items()
    }
    return _Program(request, functions)
