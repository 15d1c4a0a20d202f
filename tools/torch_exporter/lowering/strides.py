"""What a back end that picks its own layouts must know about the traced ones."""

import torch
from torch._prims_common import is_contiguous_or_false, suggest_memory_format
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true


def layout_of(tensor: torch.Tensor) -> torch.memory_format:
    """An image of one pixel or one channel can be contiguous, yet pass on channels_last."""
    with disable_proxy_modes_tracing():  # Its sizes may belong to an earlier trace.
        return suggest_memory_format(tensor)


def is_row_major(tensor: torch.Tensor) -> bool:
    return is_contiguous_or_false(tensor) and layout_of(tensor) is torch.contiguous_format


def reads_hidden_strides(node: torch.fx.Node) -> bool:
    """Whether it is an as_strided whose result depends on how its input happens to be stored."""
    if node.target is not torch.ops.aten.as_strided.default:
        return False
    tensor = node.all_input_nodes[0].meta["val"]
    with disable_proxy_modes_tracing():
        is_whole = tensor.untyped_storage().nbytes() == tensor.numel() * tensor.itemsize
        return not (tensor.is_contiguous() and statically_known_true(is_whole))
