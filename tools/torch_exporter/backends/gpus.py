"""Chooses and checks the GPUs that an artifact is compiled for, by their compute capabilities."""

import os

from torch_artifacts import gpu
from torch_artifacts.errors import LoadError
from torch_exporter.backends import CompileRequest
from torch_exporter.errors import ExportError

AMPERE = 80


def local_architecture(request: CompileRequest, compiler: str) -> int:
    """Returns the architecture of this machine's GPU, for a compiler that times kernels on it.

    Raises if `cuda_archs` names another, since a shared cache would then serve a wrong artifact.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        raise ExportError(f"{compiler} needs a GPU to build. Pass --on-gpu to let it see one.")
    try:
        present = gpu.architectures()[0]
    except LoadError as error:
        raise ExportError(f"{compiler} needs a GPU to build. {error}") from None
    wanted = list(request.cuda_archs or [present])
    is_compatible = request.settings.get("hardware_compatible") and present in wanted
    if wanted != [present] and not is_compatible:
        raise ExportError(
            f"{compiler} builds for the local GPU, whose architecture is {present}, but "
            f"`cuda_archs` is {wanted}. Set `cuda_archs = [{present}]`, or build on a machine "
            "with the GPU that you want."
        )
    return present


def unsupported_types(request: CompileRequest, arch: int) -> set[str]:
    """Returns the artifact's float types that the GPU lacks. Turing has no bfloat16 or TF32."""
    used = {request.graph.precision, request.settings.get("precision", "")}
    return used & {"bfloat16", "tf32"} if arch < AMPERE else set()


def require_precision(request: CompileRequest, arch: int) -> None:
    if unsupported := unsupported_types(request, arch):
        raise ExportError(
            f"A GPU of architecture {arch}, such as the T4, cannot compute in "
            f"{min(unsupported)}. Use float16, or GPUs from {AMPERE} up."
        )
