"""The Target for CPUs. It chooses each operator's algorithm and schedule."""

from collections.abc import Sequence
from pathlib import Path

import torch
import tvm
from tvm import tirx

from torch_kernels.cpu import cache_attention, int8_images, windows, winograd
from torch_kernels.cpu.attention import attention_schedule, fused_attention
from torch_kernels.cpu.grouped_matmul import grouped_matmul
from torch_kernels.cpu.int8_matmul import (
    INT8_SCHEDULE,
    dequantized_filters,
    int8_convolution,
    int8_matmul,
)
from torch_kernels.cpu.kernel import Cpu, CpuKernel
from torch_kernels.cpu.matmul import LeftSide, can_prepare_rows, default_schedule, tiled_matmul
from torch_kernels.cpu.microkernel import PackedMatrices, knob_choices
from torch_kernels.dtypes import compute_dtype
from torch_kernels.ir import Buffer, Kernel, LoopNest, Method, Result, Value, Variable
from torch_kernels.ir.in_place import InPlace
from torch_kernels.ir.method import Call
from torch_kernels.ir.module import Module
from torch_kernels.ir.schedules import Schedule
from torch_kernels.ir.sizes import Ranges, prod
from torch_kernels.ir.target import Attention, Convolution, Target
from torch_kernels.ir.values import channels_last
from torch_kernels.ir.window import WindowReduction
from torch_kernels.quant.activations import WORD
from torch_kernels.quant.policy import can_use_int8, in_precision, matmul_format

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
        stored_as = matmul_format(method, right) if left.shape == whole else None
        default = self._default(method, right, is_int8=bool(stored_as))
        schedule = method.scheduler.choose(knob_choices(cpu), default)
        left = method.cast(left, out.dtype)
        if left.shape != whole or not can_prepare_rows(method, left, left.rank - 1):
            left = method.materialize(left).expand(whole)
        if stored_as and stored_as.group_size:
            return grouped_matmul(method, cpu, left, right, stored_as.bits, schedule)
        if stored_as:
            return int8_matmul(method, cpu, left, right, batch_axes, schedule)
        return tiled_matmul(method, cpu, LeftSide(left, batch_axes, 1), right, schedule)

    def convolution(self, method: Method, convolution: Convolution) -> Value:
        """Convolves by Winograd's method, or as a matmul in floats or in int8."""
        cpu, (_, inputs, *taps) = self.cpu, convolution.filters.shape
        matrices = in_precision(method, convolution.filter_matrices(method))
        has_whole_words = convolution.groups == 1 or inputs % WORD == 0
        is_int8 = has_whole_words and can_use_int8(method, matrices, inputs * prod(taps))
        schedule = self._convolution_schedule(method, convolution, matrices, is_int8)
        if schedule["winograd"] and winograd.is_eligible(convolution):
            if is_int8:
                filters = dequantized_filters(method, matrices)
            else:
                filters = (packed := PackedMatrices.of(method, matrices, 1)), packed.panels.load
            return winograd.convolve(method, cpu, convolution, filters, schedule)

        if convolution.is_pointwise:
            x = method.cast(convolution.x, convolution.out.dtype)
            order = channels_last(x.rank)
            if not can_prepare_rows(method, x, 1):
                x = method.contiguous(x, order)
            rows = convolution.windows(x.permute(order))
        elif not is_int8:
            rows = convolution.windows(convolution.padded_image(method))
        if not is_int8:
            left = LeftSide(rows, 1, len(taps) + 1)
            loops = tiled_matmul(method, cpu, left, matrices, schedule)
        elif convolution.is_pointwise:
            loops = int8_matmul(method, cpu, rows, matrices, 1, schedule)
        else:
            loops = int8_convolution(method, cpu, convolution, matrices, schedule)
        result = convolution.result(method, loops)
        result.has_whole_pixels = convolution.groups == 1
        return result

    def depthwise_input(self, method: Method, x: Value) -> Value:
        if int8_images.is_worthwhile(method, x):
            return int8_images.stored_in_int8(method, x)
        return super().depthwise_input(method, x)

    def _default(self, method: Method, right: Value, is_int8: bool) -> dict[str, int]:
        itemsize = 1 if is_int8 else right.dtype.itemsize
        return default_schedule(method, self.cpu, right, itemsize) | (
            INT8_SCHEDULE if is_int8 else {}
        )

    def _convolution_schedule(
        self, method: Method, convolution: Convolution, matrices: Value, is_int8: bool
    ) -> Schedule:
        largest = method.options.winograd if winograd.is_eligible(convolution) else 0
        sizes = [size for size in winograd.TILE_SIZES if size <= largest]
        speed = (4 if self.cpu.has_vnni else 1.8) if is_int8 else 1
        tile = winograd.default_tile(method, convolution, sizes, speed)
        default = self._default(method, matrices, is_int8) | {"winograd": tile}
        choices = {**knob_choices(self.cpu), "winograd": winograd.TILE_SIZES}
        # Only a direct convolution quantizes its input, and tuning must not change the results.
        sizes = [size for size in sizes if not is_int8 or bool(size) == bool(tile)]
        return method.scheduler.choose(
            choices, default | (winograd.SCHEDULE if tile else {}), searched={"winograd": sizes}
        )

    def reduce_windows(self, method: Method, reduction: WindowReduction) -> Value:
        out, x = reduction.out, method.reusable(reduction.x)
        if not windows.is_eligible(method, reduction):
            return super().reduce_windows(method, reduction)
        loops = windows.reduce_windows(self.cpu, reduction)
        return method.loop_nest(out.shape, compute_dtype(out.dtype), loops, method.order(x))

    def loop_kernel(self, method: Method, updated: Sequence[Buffer], body: InPlace) -> Call | None:
        """Inlines the body's kernels. The virtual machine would take longer than small ones do."""
        if not all(isinstance(call.function, tirx.PrimFunc) for call in body.calls):
            return None
        kernel = CpuKernel(method.ranges, self.cpu.lanes)
        with kernel.while_true(updated[0]):
            for call in body.calls:
                arguments = [*call.inputs, *call.outputs]
                kernel.inline(call.function, [body.buffers.get(x, x) for x in arguments])
        written = dict.fromkeys(each for call in body.calls for each in call.outputs)
        temporary = [each for each in written if each not in (*updated, *body.buffers)]
        return Call("loop", *kernel.function(temporary), temporary, is_check=False)

    def attention(self, method: Method, attention: Attention) -> Value:
        schedule = attention_schedule(method, self.cpu)
        if cache_attention.is_eligible(method, attention):
            return cache_attention.cache_attention(method, self.cpu, attention, schedule["unroll"])
        return fused_attention(method, self.cpu, attention, schedule)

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
