"""For compilers that time their kernels on the GPU of the build machine."""

import os

from torch_artifacts import gpu
from torch_artifacts.errors import LoadError
from torch_exporter.backends import CompileRequest
from torch_exporter.errors import ExportError


def require_match(request: CompileRequest, compiler: str) -> None:
    """Otherwise a cache would hand one GPU's artifact to those who asked for another's."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        raise ExportError(f"{compiler} needs a GPU to build. Pass --on-gpu, and do not hide it.")
    try:
        present = gpu.architectures()[0]
    except LoadError as error:
        raise ExportError(f"{compiler} needs a GPU to build. {error}") from None
    suits_all = request.settings.get("hardware_compatible") and present in request.cuda_archs
    if list(request.cuda_archs) != [present] and not suits_all:
        raise ExportError(
            f"{compiler} builds for the GPU at hand, whose architecture is {present}, but "
            f"`cuda_archs` is {list(request.cuda_archs)}. Set `cuda_archs = [{present}]`, or build "
            "on the one GPU that it should name."
        )
