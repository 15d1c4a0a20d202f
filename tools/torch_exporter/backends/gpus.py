"""Chooses and checks the GPUs that an artifact is compiled for, by their compute capabilities."""

import os

from torch_artifacts import gpu
from torch_artifacts.errors import LoadError
from torch_exporter.backends import CompileRequest
from torch_exporter.errors import ExportError

AMPERE = 80


def of_build_machine(request: CompileRequest, compiler: str) -> int:
    """Returns the architecture of the GPU at hand, for a compiler that times its kernels there.

    It must be the one in `cuda_archs`, or a cache would hand its artifact to those with another.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        raise ExportError(f"{compiler} needs a GPU to build. Pass --on-gpu, and do not hide it.")
    try:
        present = gpu.architectures()[0]
    except LoadError as error:
        raise ExportError(f"{compiler} needs a GPU to build. {error}") from None
    wanted = list(request.cuda_archs or [present])
    if wanted != [present] and not (
        request.settings.get("hardware_compatible") and present in wanted
    ):
        raise ExportError(
            f"{compiler} builds for the GPU at hand, whose architecture is {present}, but "
            f"`cuda_archs` is {wanted}. Set `cuda_archs = [{present}]`, or build on the one GPU "
            "that it should name."
        )
    return present


def has_precision(request: CompileRequest, arch: int) -> bool:
    """Returns whether that GPU can compute in the artifact's types. Turing lacks two of them."""
    return arch >= AMPERE or not _types_from_ampere(request)


def require_precision(request: CompileRequest, arch: int) -> None:
    if not has_precision(request, arch):
        raise ExportError(
            f"A GPU of architecture {arch}, such as the T4, cannot compute in "
            f"{min(_types_from_ampere(request))}. Use float16, or GPUs from {AMPERE} up."
        )


def _types_from_ampere(request: CompileRequest) -> set[str]:
    return {request.graph.precision, request.settings.get("precision", "")} & {"bfloat16", "tf32"}
