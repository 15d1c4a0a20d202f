"""Attention on a GPU, as a matmul, a softmax and a matmul. All scores pass through memory."""

from torch_kernels.dtypes import compute_dtype
from torch_kernels.ir import Expr, Index, Kernel, Method, Value
from torch_kernels.ir.sizes import quotient, replaced
from torch_kernels.ir.target import Attention
from torch_kernels.ir.values import Result
from torch_kernels.ops.matmul import matmul
from torch_kernels.ops.normalization import safe_softmax


def unfused_attention(method: Method, attention: Attention) -> Value:
    out, queries, keys, values = attention.out, attention.queries, attention.keys, attention.values
    *batch, rows, _ = out.shape

    def for_each_head(x: Value) -> Value:
        x = method.reusable(x)
        if x.rank < 3 or x.shape[-3] in (1, batch[-1]):
            return x
        group, shape = batch[-1] // x.shape[-3], replaced(x.shape, x.rank - 3, batch[-1])

        def element(kernel: Kernel, at: Index) -> Expr:
            return x.load(kernel, replaced(at, x.rank - 3, quotient(at[-3], group)))

        return method.compute(shape, x.dtype, element, x.cost + 1, method.order(x))

    exact = Result((*batch, rows, keys.shape[-2]), compute_dtype(out.dtype))
    queries = method.reusable(queries).expand([*batch, *queries.shape[-2:]])
    raw = method.materialize(matmul(method, exact, queries, for_each_head(keys).transposed()))
    scores = method.compute(
        exact.shape,
        exact.dtype,
        lambda kernel, at: attention.score(kernel, raw.load(kernel, at), at),
    )
    weights = method.materialize(safe_softmax(method, exact, scores, -1))
    return method.cast(matmul(method, out, weights, for_each_head(values)), out.dtype)
