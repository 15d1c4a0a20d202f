"""The Target for CPUs. It chooses each operator's algorithm and schedule."""

import dataclasses
from pathlib import Path

import torch
import tvm

from torch_kernels.cpu import winograd
from torch_kernels.cpu.attention import fused_attention
from torch_kernels.cpu.int8_matmul import INT8_SCHEDULE, int8_matmul
from torch_kernels.cpu.kernel import Cpu, CpuKernel
from torch_kernels.cpu.matmul import Tiling, default_schedule, knob_choices, tiled_matmul
from torch_kernels.ir import Kernel, LoopNest, Method, Result, Value, Variable
from torch_kernels.ir.module import Module
from torch_kernels.ir.schedules import Schedule
from torch_kernels.ir.sizes import Ranges, prod
from torch_kernels.ir.target import Attention, Convolution, Target
from torch_kernels.ir.values import channels_last
from torch_kernels.quant.activations import WORD, quantize
from torch_kernels.quant.policy import can_use_int8, in_precision

# Each library holds a copy of the thread pool. Its header says why.
_THREAD_POOL = Path(__file__).parents[3] / "runtime/cc/torch_artifacts/backends/tvm_pool.cc"


class CpuTarget(Target):
    def __init__(self, cpu: Cpu) -> None:
        self.cpu, self.name, self.supports_int8 = cpu, cpu.name, "avx2" in cpu.features
        self.tvm_target = tvm.target.Target({"kind": "llvm", **cpu.llvm_options})

    def kernel(self, ranges: Ranges) -> Kernel:
        return CpuKernel(ranges, self.cpu.lanes)

    def matmul(self, method: Method, out: Result, left: Value, right: Value) -> LoopNest:
        cpu, batch_axes, whole = self.cpu, right.rank - 2, (*out.shape[:-1], left.shape[-1])
        default = default_schedule(cpu, method.ranges.typical(out.shape[-1]))
        if left.shape == whole and can_use_int8(method, right, left.shape[-1]):
            schedule = method.scheduler.choose(knob_choices(cpu), default | INT8_SCHEDULE)
            quantized = quantize(method, left, left.rank - 1)
            return int8_matmul(method, cpu, quantized, right, batch_axes, schedule)
        tiling = Tiling.of(method.scheduler.choose(knob_choices(cpu), default), cpu)
        left = method.materialize(method.cast(left, out.dtype)).expand(whole)
        return tiled_matmul(method, cpu, left, right, batch_axes, tiling)

    def convolution(self, method: Method, convolution: Convolution) -> Value:
        """Convolves by Winograd's method, or as a matmul in floats or in int8."""
        cpu, schedule = self.cpu, _convolution_schedule(method, self.cpu, convolution)
        if schedule["winograd"]:
            return winograd.convolve(method, cpu, convolution, schedule)
        x, filters = convolution.x, convolution.filters
        matrices = in_precision(method, convolution.filter_matrices(method))
        has_whole_words = convolution.groups == 1 or filters.shape[1] % WORD == 0
        if has_whole_words and can_use_int8(method, matrices, prod(filters.shape[1:])):
            x = method.contiguous(x, order := channels_last(x.rank))
            padded = convolution.window.padded(method, x, convolution.out.shape[2:]).permute(order)
            image = quantize(method, x.permute(order), 1, padded)
            left = dataclasses.replace(image, words=convolution.windows(image.words))
            loops = int8_matmul(method, cpu, left, matrices, 1, schedule, lambda at: at[1:2])
        else:
            windows = convolution.windows(convolution.padded_image(method))
            loops = tiled_matmul(method, cpu, windows, matrices, 1, Tiling.of(schedule, cpu))
        return convolution.result(method, loops)

    def attention(self, method: Method, attention: Attention) -> Value:
        return fused_attention(method, self.cpu, attention)

    def require(self, method: Method, holds: Value, message: str) -> None:
        kernel = method.kernel()
        always = Variable(kernel, torch.bool, 1, True)
        with kernel.loops(holds.shape) as index:
            always.set(always.get() & holds.load(kernel, index))
        kernel.require(always.get(), message)
        method.call(kernel, Value.allocate(torch.uint8, [1]), name="check", check=True)

    def export(self, module: Module, compiler: str, scratch: Path, library: Path) -> None:
        pool = [str(_THREAD_POOL), "-std=c++17", "-O2", "-fPIC", "-fno-exceptions", "-pthread"]
        module.export(self.tvm_target, compiler, scratch, library, pool)


def _convolution_schedule(method: Method, cpu: Cpu, convolution: Convolution) -> Schedule:
    options, columns = method.options, convolution.out.shape[1] // convolution.groups
    sizes = winograd.tile_sizes(method, cpu, convolution)
    default = default_schedule(cpu, method.ranges.typical(columns))
    default["winograd"] = winograd.default_tile(method, sizes, convolution)
    if options.quantize and default["winograd"] < 4:
        default |= INT8_SCHEDULE
    if options.precision or options.quantize:
        # Each tile size rounds different numbers, and tuning must not change the results.
        sizes = [default["winograd"]]
    return method.scheduler.choose({**knob_choices(cpu), "winograd": sizes}, default)
