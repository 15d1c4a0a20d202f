"""The matmul of activations and weights that are quantized in groups, as in quant/groups.py.

Each group of 32 activations is quantized to int8 with its own scale. A group's dot product is then
exact in integers, and is scaled once into a float sum.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from tvm import tirx

from torch_kernels.cpu.int8_matmul import dot_plus, pairs_of_products, sums_of_pairs
from torch_kernels.cpu.kernel import Cpu
from torch_kernels.cpu.matmul import LeftSide, tiled_matmul
from torch_kernels.cpu.microkernel import Pointer, Tiling
from torch_kernels.ir import Expr, Index, Kernel, LoopNest, Method, Size, Value, Variable
from torch_kernels.ir.expr import type_name
from torch_kernels.ir.schedules import Schedule
from torch_kernels.ir.vector_math import ROUNDER
from torch_kernels.quant.activations import WORD
from torch_kernels.quant.groups import GROUP_SIZE, INT4_ZERO_POINT, block_words, grouped_words

_WORDS = GROUP_SIZE // WORD
# A prepared group is its words, its scale, and what the weights' zero point adds to a dot product.
_SCALE, _OFFSET, _PREPARED = _WORDS, _WORDS + 1, _WORDS + 2
_LOW_HALVES, _SIGN_BITS = 0x0F0F0F0F, 0x80808080
_SMALLEST_SCALE = 1e-30


def grouped_matmul(
    method: Method, cpu: Cpu, left: Value, right: Value, bits: int, schedule: Schedule
) -> LoopNest:
    words = method.precompute(grouped_words, right, bits)
    return tiled_matmul(method, cpu, _Groups(cpu, left, bits, words.shape[0]), words, schedule)


class _Groups(LeftSide):
    spare_registers = 5
    work_per_term = 32

    def __init__(self, cpu: Cpu, value: Value, bits: int, weight_words: Size) -> None:
        super().__init__(value, 0, 1)
        self._bits, self._has_vnni = bits, cpu.has_vnni
        # The instructions need one operand unsigned. Without VNNI, 8 such bits could saturate.
        self._zero_point = INT4_ZERO_POINT if bits == 4 else 128 * cpu.has_vnni
        self._groups = int(value.shape[-1]) // GROUP_SIZE
        self.depth, self.scratch_length = [(weight_words, 1)], self._groups * _PREPARED

    def prepare(self, kernel: Kernel, row: Index, prepared: Pointer) -> None:
        with kernel.loop(self._groups) as group:
            x = self.element(kernel, row, group * GROUP_SIZE + kernel.lane(GROUP_SIZE))
            x = kernel.bind(x.broadcast(GROUP_SIZE), torch.float32, GROUP_SIZE)
            # Without their signs, floats are in the order of their bits, and NaN is the greatest.
            largest = (x.bitcast(torch.int32) & 0x7FFFFFFF).reduce_lanes(Expr.maximum)
            scale = (largest.bitcast(torch.float32) * (1 / 127)).maximum(_SMALLEST_SCALE)
            shifted = x.mul_add(1 / scale, ROUNDER)  # Its lowest byte is the rounded number.
            words = _as(shifted.bitcast(torch.int32).to(torch.uint8), torch.int32)
            start = prepared + group * _PREPARED
            start.store(kernel, kernel.lane(_WORDS), words.bitcast(torch.float32))
            start.store(kernel, _SCALE, scale)
            if self._zero_point:
                total = (shifted - ROUNDER).reduce_lanes(Expr.__add__)
                offset = (total * -self._zero_point).to(torch.int32)
                start.store(kernel, _OFFSET, offset.bitcast(torch.float32))

    def multiply(
        self,
        kernel: Kernel,
        tiling: Tiling,
        width: int,
        rows: Sequence[Pointer],
        columns: Sequence[Pointer],
        results: Sequence[Pointer],
        prefetch: Callable[[Size, int], None] | None,
    ) -> None:
        lanes, lane, size = tiling.lanes, kernel.lane(tiling.lanes), block_words(self._bits)
        totals = [[Variable(kernel, torch.float32, lanes, 0) for _ in columns] for _ in rows]

        def add_group(block: Size, half: Size) -> None:
            def weights(word: Size) -> list[Expr]:
                return [x.load(kernel, (block * size + word) * width + lane) for x in columns]

            groups = [row + (2 * block + half) * _PREPARED for row in rows]
            dot = self._dot_int8 if self._bits == 8 else self._dot_int4
            dot = self._dot_with_vnni if self._has_vnni else dot
            sums = dot(kernel, groups, lambda word: weights(1 + half * self._bits + word))
            shift = kernel.number(16 - 16 * half, torch.int32)
            scales = [((x << shift) & -0x10000).bitcast(torch.float32) for x in weights(0)]
            for group, row_sums, row_totals in zip(groups, sums, totals, strict=True):
                for each, scale, total in zip(row_sums, scales, row_totals, strict=True):
                    factor = scale * group.load(kernel, _SCALE)
                    total.set(each.to(torch.float32).mul_add(factor, total.get()))

        with kernel.loop(self._groups // 2) as block:
            if prefetch:
                prefetch(block * size, size)
            with kernel.loop(2) as half:
                add_group(block, half)
        if self._groups % 2:
            add_group(self._groups // 2, 0)
        for result, row_totals in zip(results, totals, strict=True):
            for n, total in enumerate(row_totals):
                result.store(kernel, n * lanes + lane, total.get())

    def _dot_with_vnni(
        self, kernel: Kernel, groups: Sequence[Pointer], weights: Callable[[Size], list[Expr]]
    ) -> list[list[Expr]]:
        sums = [[Variable(kernel, torch.int32, x.lanes, 0) for x in weights(0)] for _ in groups]
        for group, row_sums in zip(groups, sums, strict=True):
            for total in row_sums:
                total.set(group.load(kernel, _OFFSET).bitcast(torch.int32))
        with kernel.loop(_WORDS) as word:
            if self._bits == 8:
                levels = [x ^ _SIGN_BITS for x in weights(word)]
            else:
                high, word_of_weights = kernel.unravel(word, [2, _WORDS // 2])
                shift = kernel.number(4 * high, torch.int32)
                levels = [(x >> shift) & _LOW_HALVES for x in weights(word_of_weights)]
            for group, row_sums in zip(groups, sums, strict=True):
                x = group.load(kernel, word).bitcast(torch.int32)
                for level, total in zip(levels, row_sums, strict=True):
                    total.set(dot_plus(level, x, total.get(), has_vnni=True))
        return [[each.get() for each in row] for row in sums]

    def _dot_int8(
        self, kernel: Kernel, groups: Sequence[Pointer], weights: Callable[[Size], list[Expr]]
    ) -> list[list[Expr]]:
        """Moves each weight's sign to the activation, which leaves the weight unsigned."""
        sums = [[Variable(kernel, torch.int32, x.lanes, 0) for x in weights(0)] for _ in groups]
        with kernel.loop(_WORDS) as word:
            signed = weights(word)
            magnitudes = [_as(abs(_as(each, torch.int8)), torch.int32) for each in signed]
            for group, row_sums in zip(groups, sums, strict=True):
                x = group.load(kernel, word).bitcast(torch.int32)
                for sign, magnitude, total in zip(signed, magnitudes, row_sums, strict=True):
                    operands = magnitude, _with_signs(x, sign), total.get()
                    total.set(dot_plus(*operands, has_vnni=False))
        return [[each.get() for each in row] for row in sums]

    def _dot_int4(
        self, kernel: Kernel, groups: Sequence[Pointer], weights: Callable[[Size], list[Expr]]
    ) -> list[list[Expr]]:
        """Sums a group in int16, which holds 16 products of 15 and 127."""
        sums = [[Variable(kernel, torch.int32, x.lanes, 0) for x in weights(0)] for _ in groups]
        with kernel.loop(_WORDS // 2) as word:
            for high in (0, 1):
                levels = [(each >> 4 * high) & _LOW_HALVES for each in weights(word)]
                for group, row_sums in zip(groups, sums, strict=True):
                    x = group.load(kernel, word + high * _WORDS // 2).bitcast(torch.int32)
                    for level, total in zip(levels, row_sums, strict=True):
                        pairs = pairs_of_products(level, x)
                        total.set(_as(_add(_as(total.get(), torch.int16), pairs), torch.int32))

        def finished(group: Pointer, total: Expr) -> Expr:
            offset = group.load(kernel, _OFFSET).bitcast(torch.int32)
            return _add(sums_of_pairs(_as(total, torch.int16)), offset)

        pairs_of_rows = zip(groups, sums, strict=True)
        return [[finished(group, each.get()) for each in row] for group, row in pairs_of_rows]


def _as(x: Expr, dtype: torch.dtype) -> Expr:
    """Returns the same bits as a vector of another element size."""
    lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
    return x.kernel.bind(tirx.reinterpret(type_name(dtype, lanes), x.tir), dtype, lanes)


def _add(first: Expr, second: Expr) -> Expr:
    total = tirx.Add(first.tir, second.broadcast(first.lanes))
    return first.kernel.bind(total, first.dtype, first.lanes)


def _with_signs(word: Expr, signs: Expr) -> Expr:
    """Returns the word in each lane, with its bytes negated where those of `signs` are negative."""
    kernel = signs.kernel
    repeated = kernel.bind(word.broadcast(signs.lanes), torch.int32, signs.lanes)
    x, signs = _as(repeated, torch.int8), _as(signs, torch.int8)
    if x.lanes != 32:  # AVX-512 lacks the instruction, but can subtract under a mask.
        return _as((signs < 0).select(-x, x), torch.int32)
    call: Any = tirx.call_llvm_pure_intrin("int8x32", "llvm.x86.avx2.psign.b", x.tir, signs.tir)
    return _as(kernel.bind(call, torch.int8, 32), torch.int32)
