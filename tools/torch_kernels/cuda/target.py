"""The Target for NVIDIA GPUs."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from torch_kernels.cpu.target import CpuTarget
from torch_kernels.cuda import fat_binary
from torch_kernels.cuda.kernel import THREADS, BlockRow, CudaKernel
from torch_kernels.cuda.matmul import tiled_matmul
from torch_kernels.dtypes import compute_dtype
from torch_kernels.ir import Expr, Index, Kernel, LoopNest, Method, Result, Value
from torch_kernels.ir.method import Call
from torch_kernels.ir.module import Module
from torch_kernels.ir.rows import Row, is_innermost_reduced
from torch_kernels.ir.sizes import Ranges, index_from, prod, quotient, replaced
from torch_kernels.ir.target import Attention, Convolution, Target
from torch_kernels.ops.matmul import matmul
from torch_kernels.ops.normalization import safe_softmax
from torch_kernels.quant.policy import in_precision

_WARP = 32


class CudaTarget(Target):
    name = "cuda"

    def __init__(self, host: CpuTarget, archs: Sequence[int], source_file: Path) -> None:
        """Empty `archs` stand for all current GPUs. The CUDA source is saved to `source_file`."""
        self.archs = archs or fat_binary.DEFAULT_ARCHS
        self._host, self._source_file = host, source_file

    def kernel(self, ranges: Ranges) -> Kernel:
        return CudaKernel(ranges)

    def matmul(self, method: Method, out: Result, left: Value, right: Value) -> LoopNest:
        left = method.reusable(left).expand([*out.shape[:-1], left.shape[-1]])
        return tiled_matmul(method, left, right, right.rank - 2)

    def convolution(self, method: Method, convolution: Convolution) -> Value:
        method.readable(convolution.x)
        matrices = in_precision(method, convolution.filter_matrices(method))
        windows = convolution.windows(convolution.padded_image(method))
        return convolution.result(method, tiled_matmul(method, windows, matrices, 1))

    def attention(self, method: Method, attention: Attention) -> Value:
        """Computes a matmul, a softmax and a matmul. All scores pass through memory."""
        out, queries, keys = attention.out, attention.queries, attention.keys
        *batch, rows, _ = out.shape

        def for_each_head(x: Value) -> Value:
            x = method.reusable(x)
            if x.rank < 3 or x.shape[-3] in (1, batch[-1]):
                return x
            group, shape = batch[-1] // x.shape[-3], replaced(x.shape, x.rank - 3, batch[-1])

            def element(kernel: Kernel, at: Index) -> Expr:
                return x.load(kernel, replaced(at, x.rank - 3, quotient(at[-3], group)))

            return method.compute(shape, x.dtype, element, x.cost + 1, method.order(x))

        shape, dtype = (*batch, rows, keys.shape[-2]), compute_dtype(out.dtype)
        queries = method.reusable(queries).expand([*batch, *queries.shape[-2:]])
        raw = matmul(method, Result(shape, dtype), queries, for_each_head(keys).transposed())
        method.materialize(raw)
        scores = method.compute(shape, dtype, lambda k, at: attention.score(k, raw.load(k, at), at))
        weights = method.materialize(safe_softmax(method, Result(shape, dtype), scores, -1))
        return method.cast(matmul(method, out, weights, for_each_head(attention.values)), out.dtype)

    def require(self, method: Method, holds: Value, message: str) -> None:
        """Has the host raise the error, since a device assertion would ruin the CUDA context."""
        verdict, kernel = Value.allocate(torch.bool, []), method.kernel()
        verdict.store(kernel, [], kernel.number(True, torch.bool))
        with (
            kernel.parallel_loops(holds.shape, holds.numel) as index,
            kernel.when(~holds.load(kernel, index)),
        ):
            verdict.store(kernel, [], kernel.number(False, torch.bool))
        method.call(kernel, verdict, name="check")
        host = self._host.kernel(method.ranges)
        host.require(verdict.load(host, []), message)
        method.calls.append(Call("verdict", *host.function(()), (), is_check=True, on_host=True))

    def export(self, module: Module, compiler: str, scratch: Path, library: Path) -> None:
        fat_binary.load_module_factory(compiler, scratch)
        with fat_binary.compiled_for(self.archs, self._source_file):
            target = fat_binary.tvm_target(self._host.tvm_target, self.archs)
            module.export(target, compiler, scratch, library)

    def each_row(
        self, kernel: Kernel, x: Value, order: Sequence[int], axes: Sequence[int], cost: int
    ) -> Iterator[Row]:
        """Gives each long row a thread block, unless a thread for each row coalesces better."""
        assert isinstance(kernel, CudaKernel)
        kept = [axis for axis in order if axis not in axes]
        counts = [x.shape[axis] for axis in kept]
        length = kernel.ranges.large(prod(x.shape[axis] for axis in axes))
        has_few_rows = kernel.ranges.large(prod(counts)) < length
        if length < _WARP or not (has_few_rows or is_innermost_reduced(x.shape, order, axes)):
            yield from super().each_row(kernel, x, order, axes, cost)
            return
        threads = min(max(1 << (length // 4).bit_length(), _WARP), THREADS)
        with kernel.blocks(counts, threads) as (index, thread):
            reduced_axes, first = [a for a in order if a in axes], index_from(x.rank, kept, index)
            yield BlockRow(kernel, x.shape, reduced_axes, first, 1, thread, threads)
