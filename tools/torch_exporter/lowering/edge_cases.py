"""Rewrites for arguments that a kernel treats specially, but torch's decomposition does not."""

import sys
from typing import Any

import torch
from torch._decomp import decomposition_table  # The public table omits core operators.
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

aten = torch.ops.aten
_BICUBIC = 2
_NARROW_INTEGERS = (torch.int8, torch.int16, torch.uint8)


def _reject_negative_indices(
    node: Any, x: torch.Tensor, dim: int, index: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Moves each negative index past the end, where every back end's own check finds it."""
    past_end = torch.iinfo(index.dtype).max
    return node.target(x, dim, torch.where(index < 0, past_end, index), *args, **kwargs)


def _ignore_addend(node: Any, addend: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Drops the addend if `beta=0`. Eager does not read it then, so it may hold NaN."""
    if kwargs.get("beta", 1) != 0:
        return NotImplemented
    return node.target(addend.new_zeros(()), *args, **kwargs)


def _wrapping_cast(node: Any, x: torch.Tensor, **kwargs: Any) -> Any:
    """Casts a float to a narrow integer by keeping the low bits, as eager does."""
    if not x.is_floating_point() or kwargs.get("dtype") not in _NARROW_INTEGERS:
        return NotImplemented
    bits = torch.iinfo(kwargs["dtype"])
    wide = x.to(torch.int32)
    return node.target(((wide - bits.min) & (bits.max - bits.min)) + bits.min, **kwargs)


def _integer_power(node: Any, base: Any, exponent: torch.Tensor) -> Any:
    """Keeps `number ** tensor` an integer if both operands are integers."""
    if node.meta["val"].is_floating_point():
        return NotImplemented
    bases = torch.full_like(exponent, base, dtype=node.meta["val"].dtype)
    return aten.pow.Tensor_Tensor(bases, exponent)


def _check_select_index(node: Any, x: torch.Tensor, dim: int, index: Any) -> Any:
    """Bounds-checks `x[i]` where `i` is a 0-d tensor, which Inductor would not check."""
    if isinstance(index, torch.SymInt) and has_free_unbacked_symbols(index):
        torch._check(index >= -x.shape[dim])
        torch._check(index < x.shape[dim])
    return NotImplemented


def _with_both_ends(
    node: Any, x: torch.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Any:
    """Spells out the ends of a data-dependent slice, where Inductor would write `None` in C++."""
    if not has_free_unbacked_symbols(node.meta["val"].shape[dim]):
        return NotImplemented
    return node.target(
        x, dim, 0 if start is None else start, sys.maxsize if end is None else end, step
    )


def _assume(node: Any, holds: Any, _message: str) -> Any:
    """Tells this trace what a check of the captured graph says about a data-dependent size."""
    return torch._check(holds) if isinstance(holds, torch.SymBool) else NotImplemented


def grid_sample(node: Any, image: torch.Tensor, grid: torch.Tensor, *options: Any) -> Any:
    """Samples the image without its first pixel, and adds that pixel where it has any weight.

    For a neighbour outside the image, torch's decomposition reads the first pixel and multiplies it
    by zero. If that pixel is NaN or infinite, so is the result.
    """
    if image.dim() != 4:
        return NotImplemented
    decomposition = decomposition_table[aten.grid_sampler_2d.default]
    mode, padding, _ = options
    if mode == _BICUBIC and padding:  # Every neighbour is then inside the image.
        return decomposition(image, grid, *options)
    is_first = (torch.arange(image.shape[2])[:, None] + torch.arange(image.shape[3])) == 0
    only_first = is_first.to(image.dtype).expand(image.shape[0], 1, -1, -1)
    rest, weight = (
        decomposition(each, grid, *options)
        for each in (torch.where(is_first, 0, image), only_first)
    )
    return rest + torch.where(weight == 0, 0, weight * image[..., :1, :1])


REWRITES: dict[Any, Any] = {aten.pow.Scalar: _integer_power, aten.select.int: _check_select_index}
REWRITES |= {aten._assert_scalar.default: _assume, aten.slice.Tensor: _with_both_ends}
REWRITES |= {
    getattr(aten, name).default: rewrite
    for rewrite, names in (
        (_reject_negative_indices, ["index_add", "index_copy", "index_reduce", "index_select"]),
        (_ignore_addend, ["addbmm", "addmm", "addmv", "addr", "baddbmm"]),
        (grid_sample, ["grid_sampler", "grid_sampler_2d"]),
        (_wrapping_cast, ["_to_copy"]),
    )
    for name in names
}
