"""Writes every loop as a `while_loop` over tensors, so that a back end needs only that one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from torch_exporter.capture import recurrent

aten, higher_order = torch.ops.aten, torch.ops.higher_order
_MAX_UNROLLED_STEPS = 128  # Unrolled steps can be delegated and quantized, but compile slowly.


def _row_major_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def scan(
    step: Callable[..., Any],
    initial: Sequence[Tensor],
    xs: Sequence[Tensor],
    operands: Sequence[Any],
) -> Any:
    """Does what `higher_order.scan` does. Each step writes one row of the stacked outputs."""
    carried, length = len(initial), xs[0].shape[0]
    with disable_proxy_modes_tracing():  # This call gives only the shapes of the rows.
        rows = step(*initial, *(x.new_zeros(x.shape[1:]) for x in xs), *operands)[carried:]
    stacks = [torch.zeros(length, *row.shape, dtype=row.dtype) for row in rows]
    end = carried + len(stacks)

    def body(position: Tensor, *rest: Any) -> Any:
        slices = [x.index_select(0, position)[0] for x in rest[end:][: len(xs)]]
        results = step(*rest[:carried], *slices, *rest[end + len(xs) :])
        pairs = zip(rest[carried:end], results[carried:], strict=True)
        written = [stack.index_put((position,), row[None]) for stack, row in pairs]
        return position + 1, *map(_row_major_copy, results[:carried]), *written

    _, *results = higher_order.while_loop(
        lambda position, *rest: (position < rest[end].shape[0]).any(),
        body,
        (torch.zeros(1, dtype=torch.int64), *map(_row_major_copy, initial), *stacks),
        (*xs, *operands),
    )
    return results


def _recurrent(mode: str, _node: Any, x: Tensor, *arguments: Any) -> Any:
    """Keeps a long sequence of fixed length from being unrolled."""
    if x.shape[int(arguments[-1])] <= _MAX_UNROLLED_STEPS:
        return NotImplemented
    return functools.partial(recurrent.run, scan=scan)(mode, x, *arguments)


def _gcd(_node: Any, x: Tensor, y: Tensor) -> Any:
    def step(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return torch.where(b == 0, a, b), torch.where(b == 0, 0, a.fmod(b + (b == 0)))

    initial = (
        _row_major_copy(each.abs().to(torch.result_type(x, y)))
        for each in torch.broadcast_tensors(x, y)
    )
    return higher_order.while_loop(lambda _, b: (b != 0).any(), step, tuple(initial), ())[0]


def _lcm(node: Any, x: Tensor, y: Tensor) -> Any:
    return (x.div(_gcd(node, x, y).clamp(min=1), rounding_mode="trunc") * y).abs()


def _scan_with_sizes(
    _node: Any, step: Any, initial: Any, xs: Any, operands: Any, **options: Any
) -> Any:
    """Also passes the symbolic sizes, from which Inductor computes the shapes of the outputs."""
    lengths: list[Any] = [
        n.node for x in (*initial, *xs) for n in x.shape if isinstance(n, torch.SymInt)
    ]
    sizes = {
        symbol: n.shape_env.create_symintnode(symbol, hint=None)
        for n in lengths
        for symbol in sorted(n.expr.free_symbols, key=str)
    }
    count = len(initial) + len(xs) + len(operands)
    return higher_order.scan(
        lambda *all_: step(*all_[:count]), initial, xs, (*operands, *sizes.values()), **options
    )


AS_SCANS: dict[Any, Any] = {higher_order.scan: _scan_with_sizes}
SCANS_AS_WHILE_LOOPS: dict[Any, Any] = {
    higher_order.scan: lambda _, *arguments, **_options: scan(*arguments),
    higher_order.map_impl: lambda _, step, xs, operands, **_options: scan(step, [], xs, operands),
}
AS_WHILE_LOOPS: dict[Any, Any] = {
    **SCANS_AS_WHILE_LOOPS,
    aten.gcd.default: _gcd,
    aten.lcm.default: _lcm,
    **{getattr(aten, x).input: functools.partial(_recurrent, x) for x in recurrent.MODES},
}
