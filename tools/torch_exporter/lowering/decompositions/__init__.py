"""Operators written in simpler ones, for the back ends that lack PyTorch's own kernels.

To add one, write it in torch's operators with the signature of ATen's schema:

    @decomposes(aten.hypot.default)
    def _hypot(x: Tensor, y: Tensor) -> Tensor:
        return (x.double().square() + y.double().square()).sqrt().to(x.dtype)

It must change no tensor in place, and must not branch on a size that may be symbolic. Returning
NotImplemented keeps the operator. A back end leaves out of `TABLE` what it has a kernel for.
"""

from torch_exporter.lowering.decompositions import (  # noqa: F401 - each registers its operators
    cumulative,
    elementwise,
    linear_algebra,
    sorting,
    special,
    volumes,
)
from torch_exporter.lowering.decompositions.registry import TABLE

__all__ = ["TABLE"]
