"""The matmul of uint8 activations and int8 weights, with x86's AVX2, AVX-512 or VNNI."""

import functools
from typing import Any

import torch
from tvm import tirx

from torch_kernels.cpu.kernel import Cpu
from torch_kernels.cpu.matmul import LeftSide, tiled_matmul
from torch_kernels.cpu.microkernel import PackedMatrices, Pointer
from torch_kernels.ir import Expr, Index, Kernel, LoopNest, Method, Size, Value
from torch_kernels.ir.expr import type_name
from torch_kernels.ir.schedules import Schedule
from torch_kernels.ir.sizes import ceil_div, quotient
from torch_kernels.ir.target import Convolution
from torch_kernels.ir.values import Compute
from torch_kernels.quant import activations
from torch_kernels.quant.activations import WORD, Quantized
from torch_kernels.quant.weights import int8_factors, int8_words

# If unrolled, LLVM would reorder the sums and spill registers.
INT8_SCHEDULE = {"unroll": 1}
_SPARE_REGISTERS = 2  # Without VNNI, these hold a partial sum and a vector of ones.
# By lane count: the instructions that sum byte products in twos, and then in fours.
_INSTRUCTIONS = {
    8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}
_call = tirx.call_llvm_pure_intrin


class _Int8Side(LeftSide):
    """A left side of bytes, four to a word. Its `finish` dequantizes."""

    def __init__(self, cpu: Cpu, factors: Value, value: Value, depth_axes: int) -> None:
        super().__init__(value, factors.rank - 2, depth_axes)
        self.dtype, self._has_vnni = torch.int32, cpu.has_vnni
        self.spare_registers = 0 if cpu.has_vnni else _SPARE_REGISTERS
        self._factors = factors.expand([2, *self.batch, factors.shape[-1]])

    def multiply_add(self, left: Expr, right: Expr, total: Expr) -> Expr:
        return dot_plus(left, right, total, has_vnni=self._has_vnni)

    def dequantize(self, at: Index, total: Expr, scale: Expr, zero_point: Expr) -> Expr:
        column = [*at[: len(self.batch)], at[-1]]
        weight_scale, weight_sum = (self._factors.load(total.kernel, [n, *column]) for n in (0, 1))
        return total.to(torch.float32).mul_add(weight_scale, -zero_point * weight_sum) * scale


class _Rows(_Int8Side):
    """Float rows, each quantized with its own range. Its scale and zero point follow its words."""

    def __init__(self, cpu: Cpu, factors: Value, value: Value, depth_axes: int) -> None:
        super().__init__(cpu, factors, value, depth_axes)
        self._words = ceil_div(value.shape[-1], WORD)
        self.depth, self.scratch_length = [(self._words, 1)], self._words + 2

    def prepare(self, kernel: Kernel, row: Index, prepared: Pointer) -> None:
        read, length = functools.partial(self.element, kernel, row), self.value.shape[-1]
        parameters = activations.scale_and_zero_point(*activations.range_of(kernel, read, length))
        for position, words in activations.words_of(kernel, read, length, *parameters):
            prepared.store(kernel, position, words)
        for position, each in enumerate(parameters, self._words):
            prepared.store(kernel, position, each.bitcast(torch.int32))

    def finish(self, kernel: Kernel, at: Index, total: Expr, row: Pointer) -> Expr:
        parameters = (row.load(kernel, self._words + n).bitcast(torch.float32) for n in (0, 1))
        return self.dequantize(at, total, *parameters)


class _Windows(_Int8Side):
    """The windows of images that are quantized already."""

    def __init__(self, cpu: Cpu, factors: Value, convolution: Convolution, x: Quantized) -> None:
        super().__init__(cpu, factors, convolution.windows(x.words), convolution.x.rank - 1)
        self._parameters = x.scales, x.zero_points

    def finish(self, kernel: Kernel, at: Index, total: Expr, row: Pointer) -> Expr:
        return self.dequantize(at, total, *(x.load(kernel, at[1:2]) for x in self._parameters))


def int8_matmul(
    method: Method, cpu: Cpu, left: Value, right: Value, batch_axes: int, schedule: Schedule
) -> LoopNest:
    """Returns a `tiled_matmul` that quantizes each row of `left`."""
    words, factors = _quantized(method, right, batch_axes)
    rows = _Rows(cpu, factors, left, right.rank - batch_axes - 1)
    return tiled_matmul(method, cpu, rows, words, schedule)


def int8_convolution(
    method: Method, cpu: Cpu, convolution: Convolution, matrices: Value, schedule: Schedule
) -> LoopNest:
    """Returns the matmul of a convolution's windows. It quantizes each image as a whole."""
    words, factors = _quantized(method, matrices, 1)
    images = activations.quantize_images(method, convolution)
    return tiled_matmul(method, cpu, _Windows(cpu, factors, convolution, images), words, schedule)


def dequantized_filters(method: Method, matrices: Value) -> tuple[PackedMatrices, Compute]:
    """Returns the weights that `int8_convolution` reads, and a function that reads them as floats.

    It takes an index into their panels, but with a channel in place of a word.
    """
    words, factors = _quantized(method, matrices, 1)
    packed = PackedMatrices.of(method, words, 1)
    scales = PackedMatrices.of(method, factors, 2).panels

    def element(kernel: Kernel, at: Index) -> Expr:
        *leading, channel, column = at
        position: Size = quotient(channel, WORD)
        word = packed.panels.load(kernel, [*leading, position, column])
        shift = kernel.number(24 - 8 * (channel - position * WORD), torch.int32)
        return ((word << shift) >> 24).to(torch.float32) * scales.load(kernel, [0, *at[:2], column])

    return packed, element


def _quantized(method: Method, matrices: Value, batch_axes: int) -> tuple[Value, Value]:
    words, factors = (
        method.precompute(x, matrices, batch_axes) for x in (int8_words, int8_factors)
    )
    return words, factors


def dot_plus(unsigned: Expr, signed: Expr, total: Expr, *, has_vnni: bool) -> Expr:
    """Adds the dot product of each lane's four bytes to `total`."""
    lanes = total.lanes
    if has_vnni:
        name, operands = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", _bytes(lanes, unsigned, signed)
        result = _call(type_name(torch.int32, lanes), name, total.tir, *operands)
    else:
        result = tirx.Add(total.tir, sums_of_pairs(pairs_of_products(unsigned, signed)).tir)
    return total.kernel.bind(result, torch.int32, lanes)


def pairs_of_products(unsigned: Expr, signed: Expr) -> Expr:
    """Multiplies the bytes of two words or vectors of words, and adds neighbours into int16."""
    lanes = max(unsigned.lanes, signed.lanes)
    operands = _bytes(lanes, unsigned, signed)
    pairs = _call(type_name(torch.int16, 2 * lanes), _INSTRUCTIONS[lanes][0], *operands)
    return unsigned.kernel.bind(pairs, torch.int16, 2 * lanes)


def sums_of_pairs(x: Expr) -> Expr:
    """Adds neighbours in int16 into int32."""
    lanes, ones = x.lanes // 2, tirx.Broadcast(tirx.IntImm("int16", 1), x.lanes)
    sums = _call(type_name(torch.int32, lanes), _INSTRUCTIONS[lanes][1], x.tir, ones)
    return x.kernel.bind(sums, torch.int32, lanes)


def _bytes(lanes: int, *words: Expr) -> list[Any]:
    return [
        tirx.reinterpret(type_name(torch.int8, WORD * lanes), x.broadcast(lanes)) for x in words
    ]
