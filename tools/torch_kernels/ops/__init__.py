"""Lowers each ATen operator to the IR, for any device. torch decomposes the others into these.

To add an operator, register a function in its family's module. It takes the `Method` being built,
the result's shape and dtype, and then the operator's arguments, with a `Value` for each tensor:

    @lowers(aten.hardshrink.default, pointwise=True)
    def _hardshrink(method: Method, out: Result, x: Value, limit: float = 0.5) -> Value:
        return method.map(lambda x: (abs(x) <= limit).select(0, x), [x], out.dtype)

Repeat the defaults of ATen's schema, and the names of its keyword-only arguments. Use `method.map`
for elementwise work, `Value.view` to rearrange, `method.compute` to read other indices, and
`reductions.reduce_axes` to reduce. Pass `pointwise` only if `map` does all the reading: it lets the
operator fuse into a matmul or reduction before it. Raise `Unsupported` for arguments that you do
not handle. Then add an expression such as `F.hardshrink(x)` to the closest test in
tests/unit/tvm/ops, which compares it with eager PyTorch on the CPU and on a simulated GPU.
"""

from torch_kernels.ops import (  # noqa: F401 - each registers its operators
    attention,
    convolution,
    creation,
    indexing,
    matmul,
    normalization,
    pointwise,
    pooling,
    reductions,
    scans,
    views,
)
