"""The matmul of uint8 activations and int8 weights, with x86's AVX2, AVX-512 or VNNI."""

import functools
from collections.abc import Callable

import torch
from tvm import tirx

from torch_kernels.cpu.kernel import Cpu
from torch_kernels.cpu.matmul import Tiling, tiled_matmul
from torch_kernels.ir import Emit, Expr, Index, Kernel, LoopNest, Method, Value
from torch_kernels.ir.expr import type_name
from torch_kernels.ir.schedules import Schedule
from torch_kernels.quant.activations import WORD, Quantized
from torch_kernels.quant.weights import int8_factors, int8_words

# If unrolled, LLVM would reorder the sums and spill registers. The panels stay in the cache.
INT8_SCHEDULE = {"unroll": 1, "prefetch": 0}
_SPARE_REGISTERS = 2  # Without VNNI, these hold a partial sum and a vector of ones.
# By lane count: the instructions that sum byte products in twos, and then in fours.
_INSTRUCTIONS = {
    8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}


def int8_matmul(
    method: Method,
    cpu: Cpu,
    left: Quantized,
    right: Value,
    batch_axes: int,
    schedule: Schedule,
    scale_index: Callable[[Index], Index] = lambda at: at[:-1],
) -> LoopNest:
    """Returns a `tiled_matmul` that dequantizes. `scale_index` finds each result's scale."""
    words = method.precompute(int8_words, right, batch_axes)
    factors = method.precompute(int8_factors, right, batch_axes)
    factors = factors.expand([2, *left.words.shape[:batch_axes], right.shape[-1]])
    dot_plus = functools.partial(_dot_plus, cpu.has_vnni)
    tiling = Tiling.of(schedule, cpu, 0 if cpu.has_vnni else _SPARE_REGISTERS)
    multiply = tiled_matmul(method, cpu, left.words, words, batch_axes, tiling, dot_plus)

    def loop_nest(kernel: Kernel, emit: Emit) -> None:
        def dequantize(at: Index, total: Expr) -> None:
            weight_scale, weight_sum = (
                factors.load(kernel, [n, *at[:batch_axes], at[-1]]) for n in (0, 1)
            )
            scale, zero_point = (
                x.load(kernel, scale_index(at)) for x in (left.scales, left.zero_points)
            )
            emit(at, (total.to(torch.float32) * weight_scale - zero_point * weight_sum) * scale)

        multiply(kernel, dequantize)

    return loop_nest


def _dot_plus(has_vnni: bool, unsigned: Expr, signed: Expr, total: Expr) -> Expr:
    """Adds the dot product of each lane's four bytes to `total`."""
    lanes, call = total.lanes, tirx.call_llvm_pure_intrin
    int8s, int32s = type_name(torch.int8, WORD * lanes), type_name(torch.int32, lanes)
    operands = [tirx.reinterpret(int8s, each.broadcast(lanes)) for each in (unsigned, signed)]
    if has_vnni:
        result = call(int32s, "llvm.x86.avx512.vpdpbusd.512", total.tir, *operands)
    else:
        in_twos, in_fours = _INSTRUCTIONS[lanes]
        pairs = call(type_name(torch.int16, 2 * lanes), in_twos, *operands)
        ones = tirx.Broadcast(tirx.IntImm("int16", 1), 2 * lanes)
        result = tirx.Add(total.tir, call(int32s, in_fours, pairs, ones))
    return total.kernel.bind(result, torch.int32, lanes)
