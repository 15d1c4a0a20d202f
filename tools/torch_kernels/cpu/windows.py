"""Depthwise convolution and pooling of channels-last images on a CPU.

Vectors run along the channels. A run of neighbouring outputs stays in registers, so that each input
is loaded once for all the windows that overlap it.
"""

import torch

from torch_kernels.cpu.kernel import Cpu
from torch_kernels.cpu.microkernel import scratch
from torch_kernels.dtypes import compute_dtype
from torch_kernels.ir import Emit, Index, Kernel, LoopNest, Method, Size, Variable
from torch_kernels.ir.sizes import ceil_div, is_static, prod
from torch_kernels.ir.window import WindowReduction

_LONGEST_RUN, _SHORTEST_RUN = 8, 4
_MOST_UNROLLED_TAPS = 32
_EPILOGUE = 4  # This many vectors at a time hide the latency of a function such as exp.
_CHANNELS_AT_A_TIME = 256  # Their results wait in the L1 cache for the epilogue.


def is_eligible(method: Method, reduction: WindowReduction) -> bool:
    x, window = reduction.x, reduction.window
    return (
        x.rank == len(window.taps) + 2
        and method.order(x)[-1] == 1
        and is_static(x.shape[1], *window.taps, *window.padding)
        and window.taps[-1] <= _MOST_UNROLLED_TAPS
        and not any(map(method.ranges.may_be_zero, x.shape[2:]))
    )


def reduce_windows(cpu: Cpu, reduction: WindowReduction) -> LoopNest:
    batch, channels, *outer, width = reduction.out.shape
    dtype, chunk = compute_dtype(reduction.out.dtype), min(channels, _CHANNELS_AT_A_TIME)
    # Beside the run, registers hold a row of the filter, an input and a mask.
    longest = max(min(cpu.registers - reduction.window.taps[-1] - 2, _LONGEST_RUN), _SHORTEST_RUN)
    run = longest
    if is_static(width):
        run = min(range(longest, _SHORTEST_RUN - 1, -1), key=lambda n: ceil_div(width, n) * (n + 2))
        run = min(run, width)

    def loop_nest(kernel: Kernel, emit: Emit) -> None:
        counts = [batch, *outer, ceil_div(width, run), ceil_div(channels, chunk)]
        work = prod(reduction.out.shape) * prod(reduction.window.taps)
        with kernel.parallel_loops(counts, work) as (item, *place, number, group):
            first, start = number * run, group * chunk
            results = scratch(kernel, dtype, run * chunk)
            for at, lanes in kernel.chunk_vectors(start, channels, chunk):
                totals = _reduce_run(
                    kernel, reduction, [item, start + at, *place, first], run, lanes
                )
                for n, total in enumerate(totals):
                    results.store(kernel, n * chunk + at, total.get())
            with kernel.loop(kernel.chunk_length(first, width, run)) as n:
                for at, _ in kernel.chunk_vectors(start, channels, chunk, _EPILOGUE * kernel.lanes):
                    emit(
                        [item, start + at, *place, first + n], results.load(kernel, n * chunk + at)
                    )

    return loop_nest


def _reduce_run(
    kernel: Kernel, reduction: WindowReduction, first: Index, run: int, lanes: int
) -> list[Variable]:
    """Returns the results at the index `first`, and at the next ones along the last axis."""
    x, window, dtype = reduction.x, reduction.window, compute_dtype(reduction.out.dtype)
    totals = [Variable(kernel, dtype, lanes, reduction.initial) for _ in range(run)]
    uses: dict[int, list[tuple[int, int]]] = {}  # The outputs and taps that read each input.
    for n in range(run):
        for tap in range(window.taps[-1]):
            uses.setdefault(n * window.stride[-1] + tap * window.dilation[-1], []).append((n, tap))
    last_run = (ceil_div(reduction.out.shape[-1], run) - 1) * run * window.stride[-1]

    with kernel.loops(window.taps[:-1]) as outer_tap:
        padded = window.input_index(first[2:], [*outer_tap, 0])
        *row, start = (at - margin for at, margin in zip(padded, window.padding, strict=True))
        is_inside = kernel.number(True, torch.bool)
        for at, length in zip(row, x.shape[2:], strict=False):
            is_inside &= (kernel.number(at) >= 0) & kernel.is_below(at, length)
        with kernel.when(is_inside):
            for offset in sorted(uses):
                column: Size = start + offset
                furthest = last_run + offset - window.padding[-1]
                if (
                    offset >= window.padding[-1]
                    and kernel.ranges.upper_bound(furthest - x.shape[-1]) < 0
                ):
                    element = x.load(kernel, [*first[:2], *row, column])
                else:
                    wanted = kernel.number(column)
                    nearest = wanted.clamp(0, kernel.number(x.shape[-1] - 1))
                    element = x.load(kernel, [*first[:2], *row, kernel.as_index(nearest)])
                    element = nearest.equals(wanted).select(
                        element, kernel.number(reduction.initial, dtype)
                    )
                for n, tap in uses[offset]:
                    total = totals[n]
                    total.set(
                        reduction.fold(kernel, total.get(), element, first, [*outer_tap, tap])
                    )
    return totals
