"""The intermediate representation that operators are written in, and its translation to TVM.

A `Method` holds the kernels of one model method, and its tensors are `Value`s. A `Kernel` builds
one TIR function from loops and `Expr`s. Lengths and indices are sympy expressions (sizes.py).
control_flow.py adds branches, loops and sizes that depend on values.
`Module` joins all methods into a shared library. What depends on the device is behind `Target`.
"""

# ruff: noqa: F401 - these are the names that most operators need
from torch_kernels.ir.expr import Expr
from torch_kernels.ir.kernel import Buffer, Kernel, Variable
from torch_kernels.ir.method import Method
from torch_kernels.ir.sizes import Index, Size
from torch_kernels.ir.values import Emit, LoopNest, Result, Value
