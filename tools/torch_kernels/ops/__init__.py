"""Lowers each ATen operator to the IR, for any device. torch decomposes the others into these.

To add an operator, register a function in its family's module. It takes the `Method` being built,
the result's shape and dtype, and then the operator's arguments, with a `Value` for each tensor:

    @lowers(aten.hardshrink.default, pointwise=True)
    def _hardshrink(method: Method, out: Result, x: Value, limit: float = 0.5) -> Value:
        return method.map(lambda x: (abs(x) <= limit).select(0, x), [x], out.dtype)

Use `method.map` for elementwise work, `Value.view` to rearrange, `method.compute` to read other
indices, and `reductions.reduce_axes` to reduce. Raise `Unsupported` for arguments that you do not
handle. Then add an expression such as `F.hardshrink(x)` to that family's test, which here is
tests/unit/tvm/ops/pointwise_test.py. It is compared with eager on the CPU and on a simulated GPU.
"""

from torch_kernels.ops import (  # noqa: F401 - each registers its operators
    adaptive_pooling,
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
