"""How each ATen operator becomes kernels. torch decomposes the others into these.

TVM's own importer is not used: it ignores some arguments, loses NaN, and checks no index.
"""

from torch_exporter.backends.tvm.operators import (  # noqa: F401 - each registers its operators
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
