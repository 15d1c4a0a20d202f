"""The operator that stands for kernels/packed_layer.cc while Inductor compiles.

Inductor's private API turns it into a plain call of that function, so no loader needs the operator.
tests/unit/aoti/packed_layers_test.py fails if an upgrade moves any of it.
"""

import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._inductor import constant_folding, ir, lowering
from torch.utils._sympy.functions import FloorDiv

FUNCTION = "aoti_torch_cpu_packed_layer"
_NAME = "torch_exporter::packed_layer"
_PARAMETERS = (
    "Tensor x, Tensor weight, Tensor?[] optional, int outputs, int[] integers, float[] floats"
)
DECLARATION = (
    f'extern "C" AOTITorchError {FUNCTION}'
    f"({', '.join(['AtenTensorHandle'] * 9 + ['int64_t'] * 12 + ['double'] * 3)});\n"
)

torch.library.define(_NAME, f"({_PARAMETERS}) -> Tensor", tags=[torch.Tag.flexible_layout])
_OPERATOR = torch.ops.torch_exporter.packed_layer.default
constant_folding.add_dont_constant_fold(_OPERATOR)  # It has no kernel in this process.


def packed_layer(
    x: Tensor, weight: Tensor, optional: list[Any], outputs: int, integers: list[int], floats: Any
) -> Tensor:
    """Calls the operator. The lists follow the parameters of the C++ function."""
    if x.dim() != 3 or not integers[2]:
        result: Tensor = _OPERATOR(x, weight, optional, outputs, integers, floats)
        return result
    *others, residual = optional
    optional = [*others, None if residual is None else residual.unsqueeze(2)]
    return packed_layer(x.unsqueeze(2), weight, optional, outputs, integers, floats).squeeze(2)


def _result_shape(shape: Sequence[Any], outputs: int, integers: Sequence[int], divide: Any) -> Any:
    if not integers[2]:  # It has no taps, and so is a linear layer.
        return [*shape[:-1], outputs]
    axes = zip(shape[2:], *(integers[n : n + 2] for n in (2, 4, 6, 8)), strict=True)
    sides = (
        divide(length + 2 * padding - dilation * (taps - 1) - 1, stride) + 1
        for length, taps, stride, padding, dilation in axes
    )
    return [shape[0], outputs, *sides]


def _strides(shape: Sequence[Any], is_image: bool) -> list[Any]:
    strides, step = [1] * len(shape), 1
    for axis in (1, 3, 2, 0) if is_image else reversed(range(len(shape))):
        strides[axis], step = step, step * shape[axis]
    return strides


@torch.library.register_fake(_NAME)  # type: ignore[untyped-decorator]
def _traced(x: Tensor, _weight: Any, _optional: Any, outputs: int, integers: Any, _: Any) -> Tensor:
    shape = _result_shape(x.shape, outputs, integers, operator.floordiv)
    return x.new_empty_strided(shape, _strides(shape, bool(integers[2])))


@lowering.register_lowering(_OPERATOR, type_promotion_kind=None)
def _lowered(x: Any, weight: Any, optional: Any, outputs: int, integers: Any, floats: Any) -> Any:
    def in_memory(tensor: Any) -> Any:
        shape = tensor.get_size()
        strides = _strides(shape, bool(integers[2]) and len(shape) == 4)
        return ir.ExternKernel.require_exact_strides(tensor, list(map(sympy.sympify, strides)))

    x, weight = in_memory(x), in_memory(weight)
    # The function has no way to take a missing tensor, so the weight stands in for each.
    tensors = [weight if each is None else in_memory(each) for each in optional]
    given = sum(1 << number for number, each in enumerate(optional) if each is not None)
    shape = list(map(sympy.sympify, _result_shape(x.get_size(), outputs, integers, FloorDiv)))
    strides = list(map(sympy.sympify, _strides(shape, bool(integers[2]))))
    layout = ir.FixedLayout(x.get_device(), torch.float32, shape, strides)
    inputs, constants = [x, weight, *tensors], [given, *integers, *floats]
    return ir.TensorBox.create(
        ir.ExternKernelOut(layout, inputs, constants, cpp_kernel_name=FUNCTION)
    )
