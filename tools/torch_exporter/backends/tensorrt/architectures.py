"""Chooses the GPUs that engines are built for, and refuses those that TensorRT does not support."""

from collections.abc import Iterable, Iterator

import torch

from torch_exporter.backends import CompileRequest, gpus
from torch_exporter.backends.tensorrt.partitioning import operators_in
from torch_exporter.backends.tensorrt.settings import RTX_ARCHS
from torch_exporter.errors import ExportError
from torch_exporter.hardware import Gpus
from torch_exporter.lowering.provenance import origin_of

_TURING = 75
# Parts of the names of operators that become matmul layers.
_MATMULS = ("attention", "cdist", "dot", "linear.", "matmul", "mm.", "mv.")


def gpus_for_classic(request: CompileRequest) -> Gpus:
    """Returns the target GPUs. By default, a build on Ampere or later runs on all of those."""
    present = gpus.local_architecture(request, "Classic TensorRT")
    gpus.require_precision(request, present)
    is_asked = bool(request.settings.get("hardware_compatible"))
    if is_asked and present < gpus.AMPERE:
        raise ExportError(f"`hardware_compatible` needs a GPU from {gpus.AMPERE} up to build on.")
    if request.cuda_archs or present < gpus.AMPERE:
        return Gpus(request.cuda_archs or [present], is_asked)
    return Gpus(sorted({gpus.AMPERE, present}), later=True)


def gpus_for_rtx(request: CompileRequest, engines: Iterable[torch.fx.GraphModule]) -> Gpus:
    """Returns the target GPUs. By default, those are all that can run the engines."""
    unsupported = next(_unsupported_on_turing(engines), None)
    if not request.cuda_archs:
        suits_turing = not unsupported and not gpus.unsupported_types(request, _TURING)
        return Gpus([arch for arch in RTX_ARCHS if arch != _TURING or suits_turing])
    gpus.require_precision(request, min(request.cuda_archs))
    if unsupported and _TURING in request.cuda_archs:
        raise ExportError(
            f"On architecture {_TURING}, such as the T4, TensorRT for RTX does not support "
            f'{unsupported}. Leave {_TURING} out of `cuda_archs`, or use `tensorrt = "classic"`. '
            'For a matmul, `precision = "float16"` will also do.'
        )
    return Gpus(request.cuda_archs)


def _unsupported_on_turing(engines: Iterable[torch.fx.GraphModule]) -> Iterator[str]:
    """Yields what NVIDIA's support matrix omits. With dims, such a matmul silently gives zeros."""
    for node in (node for module in engines for node in operators_in(module)):
        origin, name = origin_of(node), str(node.target)
        operands = [each.meta.get("val") for each in node.all_input_nodes]
        if not operands or not isinstance(first := operands[0], torch.Tensor):
            continue
        is_matmul = any(each in name for each in _MATMULS) and "upsample" not in name
        if is_matmul and first.dtype is torch.float32:
            yield f"the float32 matmul in {origin}"
        if node.target is torch.ops.aten.convolution.default and first.dim() == 5:
            yield f"the 3-d convolution in {origin}"
