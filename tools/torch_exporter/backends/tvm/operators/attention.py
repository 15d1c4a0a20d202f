"""Attention, a few queries at a time, so that the scores never leave the cache."""

import functools
import math
from collections.abc import Callable

import torch

from torch_exporter.backends.tvm.codegen import functions, tiles
from torch_exporter.backends.tvm.codegen.elements import Element, computed_as
from torch_exporter.backends.tvm.codegen.kernel import Kernel
from torch_exporter.backends.tvm.codegen.loops import Row
from torch_exporter.backends.tvm.codegen.method import Method
from torch_exporter.backends.tvm.codegen.sizes import Index, Size, chunks, product, quotient
from torch_exporter.backends.tvm.codegen.tiles import Place
from torch_exporter.backends.tvm.codegen.values import Value, Yield, broadcast_index, replaced
from torch_exporter.backends.tvm.operators.creation import filled
from torch_exporter.backends.tvm.operators.matmul import product_of
from torch_exporter.backends.tvm.operators.normalization import safe_softmax
from torch_exporter.backends.tvm.operators.registry import Result, Unsupported, aten, lowers


@lowers(aten.scaled_dot_product_attention.default)
def _attention(
    method: Method,
    out: Result,
    queries: Value,
    keys: Value,
    values: Value,
    mask: Value | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if dropout:
        raise Unsupported("with dropout")
    if keys.shape[-2] == 0 or product(out.shape) == 0:
        return filled(method, out, 0)
    machine, dtype = method.scheduler.machine, computed_as(out.dtype)
    *batch, rows, columns = out.shape
    length, depth = keys.shape[-2:]
    mask = mask and method.store(mask).expand([*batch, rows, length])

    def masked(kernel: Kernel, score: Element, index: Index) -> Element:
        factor = (
            1 / kernel.number(depth, dtype).intrinsic("sqrt")
            if scale is None
            else kernel.number(scale, dtype)
        )
        score = score * factor
        if mask and mask.dtype is torch.bool:
            score = mask.at(kernel, index).pick(score, score - math.inf)
        elif mask:
            score = score + mask.at(kernel, index).to(dtype)
        if is_causal:
            score = (kernel.number(index[-1]) <= kernel.number(index[-2])).pick(score, -math.inf)
        return score

    if method.on_gpu:
        return _in_three_steps(method, out, queries, keys, values, masked)
    default = {"vectors": 2, "fewer_rows": 0, "unroll": 4}
    knobs = {knob: each for knob, each in tiles.choices(machine).items() if knob in default}
    schedule = {"block_kb": 0, "prefetch": 0, **method.scheduler.choose(knobs, default)}
    tiling, lanes = tiles.Tiling.of(schedule, machine), tiles.lanes_of(machine, dtype)
    height, width = min(tiling.rows, method.ranges.bound(rows)), lanes * tiling.vectors
    key_panels, value_panels = chunks(length, width), chunks(columns, width)

    queries = method.store(method.cast(queries, dtype)).expand([*batch, rows, depth])
    swapped = _transposed(keys)
    keys, values = (tiles.panels(method, each, each.rank - 2, width) for each in (swapped, values))

    def panel_of(packed: Value, item: Index, panel: Size) -> Place:
        assert packed.buffer
        if enable_gqa:
            item = [*item[:-1], quotient(item[-1], batch[-1] // packed.shape[-4])]
        own = broadcast_index(packed.shape[:-3], item)
        return Place(packed.buffer, packed.address([*own, panel, 0, 0]))

    def weigh(kernel: Kernel, scores: Place, query: Index) -> Element:
        """Turns a row of scores into weights, and returns what to scale their sum by."""

        def mask_score(at: Index) -> Element:
            score = masked(kernel, kernel.load(scores.buffer, scores.offset + at[0]), [*query, *at])
            kernel.store(scores.buffer, scores.offset + at[0], score)
            return score

        row = Row(kernel, [length], [0], [0], 1)
        peak = row.reduce(mask_score, Element.maximum, dtype, -math.inf)
        # As in PyTorch, a query that sees no key gives zeros.
        sees_none = peak.equals(-math.inf)
        peak = sees_none.pick(0, peak)

        def exponentiate(at: Index) -> Element:
            weight = functions.exp(kernel.load(scores.buffer, scores.offset + at[0]) - peak)
            kernel.store(scores.buffer, scores.offset + at[0], weight)
            return weight

        return sees_none.pick(0, 1 / row.sum(exponentiate, dtype))

    def nest(kernel: Kernel, give: Yield) -> None:
        assert queries.buffer
        work = product(batch) * rows * length * (depth + columns)
        multiply = functools.partial(
            tiles.multiply_tile, kernel, lanes=lanes, vectors=tiling.vectors, unroll=tiling.unroll
        )
        with kernel.tasks([*batch, chunks(rows, height)], work) as (*item, tile):
            first, stride = tile * height, key_panels * width
            present = kernel.at_most(rows - first, height)
            scores = kernel.scratch(dtype, height * stride)
            factors, sums = kernel.scratch(dtype, height), kernel.scratch(dtype, height * width)
            # Rows past the end repeat the last one.
            numbers = [kernel.at_most(row, present - 1) for row in range(height)]
            offsets = [queries.address([*item, first + number, 0]) for number in numbers]
            starts = [Place(queries.buffer, offset) for offset in offsets]
            with kernel.apart(), kernel.loop(key_panels) as panel:
                terms, result = [(depth, queries.strides()[-1])], Place(scores, panel * width)
                multiply(starts, terms, panel_of(keys, item, panel), result, result_stride=stride)
            with kernel.loop(present) as row:
                factor = weigh(kernel, Place(scores, row * stride), [*item, first + row])
                kernel.store(factors, row, factor)
            starts = [Place(scores, number * stride) for number in numbers]
            with kernel.loop(value_panels) as panel:
                terms, result = [(length, 1)], Place(sums, 0)
                right = panel_of(values, item, panel)
                with kernel.apart():
                    multiply(starts, terms, right, result, result_stride=width)
                count = tiles.columns_from(kernel, panel * width, columns, width)
                with kernel.loop(present) as row:
                    factor = kernel.load(factors, row)
                    for column, _ in kernel.vectors(count, lanes):
                        element = kernel.load(sums, row * width + column) * factor
                        give([*item, first + row, panel * width + column], element)

    # Heads lie side by side, since the next step is nearly always to join them.
    order = [0, 2, 1, 3] if len(out.shape) == 4 else []
    return method.nest(out.shape, out.dtype, nest, order)


def _transposed(x: Value) -> Value:
    return x.permute([*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _in_three_steps(
    method: Method,
    out: Result,
    queries: Value,
    keys: Value,
    values: Value,
    masked: Callable[[Kernel, Element, Index], Element],
) -> Value:
    """For a GPU. All of the scores pass through memory."""
    *batch, rows, _ = out.shape

    def for_each_head(x: Value) -> Value:
        x = method.cheap(x)
        if x.rank < 3 or x.shape[-3] in (1, batch[-1]):
            return x
        group, shape = batch[-1] // x.shape[-3], replaced(x.shape, x.rank - 3, batch[-1])

        def element(kernel: Kernel, at: Index) -> Element:
            return x.at(kernel, replaced(at, x.rank - 3, quotient(at[-3], group)))

        return method.formula(shape, x.dtype, element, x.cost + 1, method.order(x))

    exact = Result((*batch, rows, keys.shape[-2]), computed_as(out.dtype))
    queries = method.cheap(queries).expand([*batch, *queries.shape[-2:]])
    products = method.store(product_of(method, exact, queries, _transposed(for_each_head(keys))))
    scores = method.formula(
        exact.shape, exact.dtype, lambda kernel, at: masked(kernel, products.at(kernel, at), at)
    )
    weights = method.store(safe_softmax(method, exact, scores, -1))
    return method.cast(product_of(method, out, weights, for_each_head(values)), out.dtype)
