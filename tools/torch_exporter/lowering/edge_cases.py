"""Arguments that a kernel treats specially, and that torch's decomposition of it does not."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

aten = torch.ops.aten
_NARROW_INTEGERS = (torch.int8, torch.int16, torch.uint8)


def _refusing_negatives(
    node: Any, x: torch.Tensor, dim: int, index: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Moves each negative index past the end, where every back end's own check finds it."""
    past_end = torch.iinfo(index.dtype).max
    return node.target(x, dim, torch.where(index < 0, past_end, index), *args, **kwargs)


def _ignoring_addend(node: Any, addend: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """With `beta=0` the addend is not read, even if it holds NaN, as uninitialized memory may."""
    if kwargs.get("beta", 1) != 0:
        return NotImplemented
    return node.target(addend.new_zeros(()), *args, **kwargs)


def _wrapping_around(node: Any, x: torch.Tensor, **kwargs: Any) -> Any:
    """A float that is too large for a narrow integer keeps its low bits."""
    if not x.is_floating_point() or kwargs.get("dtype") not in _NARROW_INTEGERS:
        return NotImplemented
    bits = torch.iinfo(kwargs["dtype"])
    whole = x.to(torch.int32)
    return node.target(((whole - bits.min) & (bits.max - bits.min)) + bits.min, **kwargs)


def _power_of_number(node: Any, base: Any, exponent: torch.Tensor) -> Any:
    """A power of integers is an integer."""
    if node.meta["val"].is_floating_point():
        return NotImplemented
    return aten.pow.Tensor_Tensor(
        torch.full_like(exponent, base, dtype=node.meta["val"].dtype), exponent
    )


def _checking_position(node: Any, x: torch.Tensor, dim: int, index: Any) -> Any:
    """`x[i]` reads `i` out of a tensor with no axes, and Inductor would then use it unchecked."""
    if isinstance(index, torch.SymInt) and has_free_unbacked_symbols(index):
        torch._check(index >= -x.shape[dim])
        torch._check(index < x.shape[dim])
    return NotImplemented


REWRITES: dict[Any, Any] = {aten.pow.Scalar: _power_of_number, aten.select.int: _checking_position}
REWRITES |= {
    getattr(aten, name).default: rewrite
    for rewrite, names in (
        (_refusing_negatives, ["index_add", "index_copy", "index_reduce", "index_select"]),
        (_ignoring_addend, ["addbmm", "addmm", "addmv", "addr", "baddbmm"]),
        (_wrapping_around, ["_to_copy"]),
    )
    for name in names
}
