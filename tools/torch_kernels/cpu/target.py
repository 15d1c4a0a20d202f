"""The Target for CPUs."""

from pathlib import Path
from typing import Any

import torch
import tvm

from torch_kernels.cpu.attention import fused_attention
from torch_kernels.cpu.convolution import convolve
from torch_kernels.cpu.int8_matmul import INT8_SCHEDULE, int8_matmul
from torch_kernels.cpu.kernel import Cpu, CpuKernel
from torch_kernels.cpu.matmul import Tiling, default_schedule, knob_choices, tiled_matmul
from torch_kernels.ir import Kernel, Method, Value, Variable
from torch_kernels.ir.im2col import Convolution
from torch_kernels.ir.module import Module
from torch_kernels.ir.sizes import Ranges
from torch_kernels.ir.target import Attention, Target
from torch_kernels.ir.values import LoopNest, Result
from torch_kernels.quant.activations import quantize
from torch_kernels.quant.policy import can_use_int8


class CpuTarget(Target):
    def __init__(self, cpu: Cpu) -> None:
        self.cpu, self.name, self.supports_int8 = cpu, cpu.name, "avx2" in cpu.features

    @property
    def tvm_target(self) -> Any:
        return tvm.target.Target({"kind": "llvm", **self.cpu.llvm_options})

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
        return convolve(method, self.cpu, convolution)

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
        module.export(self.tvm_target, compiler, scratch, library)
