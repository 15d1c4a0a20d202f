"""Stores linear layers in int4, with a scale for each group of weights, as XNNPACK runs them.

torchao quantizes the weights. Its operators around each layer tell XNNPACK to quantize each row of
activations to int8 in each call.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node
from torchao.quantization import IntxUnpackedToInt8Tensor, quant_primitives
from torchao.quantization.quantize_.workflows import IntxChooseQParamsAlgorithm

from torch_exporter.backends import CompileRequest, keep_float
from torch_exporter.capture.graph import submodule_of
from torch_exporter.errors import ExportError
from torch_exporter.lowering.constants import constant_folding
from torch_exporter.lowering.rewriting import Rewrite

aten = torch.ops.aten
_GROUP_SIZE = 32
_FEWEST_TABLE_ELEMENTS = 2**20  # A smaller table, as of positions, would save little.
_SMALLEST_SCALE = 1e-30  # XNNPACK refuses a subnormal one.


def rewrites(request: CompileRequest, weights: Mapping[str, torch.Tensor]) -> dict[Any, Rewrite]:
    """Returns the rewrites that quantize the model while it is traced."""
    uses = request.graph.uses_of_constants()
    tables = {x for x in uses if any(user.target is aten.embedding.default for _, user in uses[x])}
    names = {
        (user, placeholder): name
        for name, pairs in uses.items()
        for placeholder, user in pairs
        if _can_quantize(user, placeholder, weights[name])
        and not keep_float.applies_to(request.settings, submodule_of(user))
    }
    if not names and not request.is_for_debugging:
        raise ExportError(
            f"`quantize` would change nothing: no linear layer has {_GROUP_SIZE} or more inputs "
            "and float32 weights, or `keep_float` names them all. Leave it out."
        )

    @functools.cache
    def quantized(name: str, is_transposed: bool) -> tuple[Any, ...]:
        with constant_folding():
            weight = weights[name].T.contiguous() if is_transposed else weights[name]
            if not weight.isfinite().all():
                raise ExportError(f"`quantize`: {name} is not finite. Name it in `keep_float`.")
            # A tied head shares the table's int8, and errors there would reach the logits undamped.
            return (
                _int8(weight) if name in tables or weight.shape[1] % _GROUP_SIZE else _int4(weight)
            )

    def linear(node: Any, x: torch.Tensor, _: Any, bias: Any = None) -> Any:
        name = names.get((node, node.args[1]))
        if not name:
            return NotImplemented
        return _linear(x, quantized(name, node.target is not aten.linear.default), bias)

    def addmm(node: Any, bias: torch.Tensor, x: torch.Tensor, *_: Any, **__: Any) -> Any:
        name = names.get((node, node.args[2]))
        return _linear(x, quantized(name, True), None) + bias if name else NotImplemented

    def embedding(node: Any, _: Any, rows: torch.Tensor, *__: Any) -> Any:
        if not (name := names.get((node, node.args[0]))):
            return NotImplemented
        levels, _, scales, *_ = quantized(name, False)
        return aten.embedding(levels, rows).float() * aten.embedding(scales, rows)

    return {
        **dict.fromkeys([aten.linear.default, aten.matmul.default, aten.mm.default], linear),
        aten.addmm.default: addmm,
        aten.embedding.default: embedding,
    }


def _can_quantize(user: Node, placeholder: Node, weight: torch.Tensor) -> bool:
    if user.kwargs or weight.dim() != 2 or weight.dtype is not torch.float32 or not weight.numel():
        return False
    if user.target is aten.embedding.default:
        return weight.numel() >= _FEWEST_TABLE_ELEMENTS
    if user.target is aten.linear.default:
        return user.args[1] is placeholder and weight.shape[1] >= _GROUP_SIZE
    is_matmul = user.target in (aten.addmm.default, aten.matmul.default, aten.mm.default)
    return is_matmul and user.args[-1] is placeholder and weight.shape[0] >= _GROUP_SIZE


def _int4(weight: torch.Tensor) -> tuple[Any, ...]:
    dtype = torch.int4  # type: ignore[attr-defined]
    return _quantized(
        weight, (1, _GROUP_SIZE), dtype, (-8, 7), IntxChooseQParamsAlgorithm.HQQ_SCALE_ONLY
    )


def _int8(weight: torch.Tensor) -> tuple[Any, ...]:
    return _quantized(
        weight, (1, weight.shape[1]), torch.int8, (-128, 127), IntxChooseQParamsAlgorithm.AFFINE
    )


def _quantized(
    weight: torch.Tensor, block: tuple[int, int], dtype: torch.dtype, limits: Any, algorithm: Any
) -> tuple[Any, ...]:
    """Returns the arguments of `dequantize_affine`."""
    result = IntxUnpackedToInt8Tensor.from_hp(
        weight, block, dtype, intx_choose_qparams_algorithm=algorithm
    )
    scales = result.scale.clamp(min=_SMALLEST_SCALE)
    return result.qdata, block, scales, result.zero_point, torch.int8, *limits


def _linear(x: torch.Tensor, weight: tuple[Any, ...], bias: torch.Tensor | None) -> torch.Tensor:
    row, mapping = [*[1] * (x.dim() - 1), x.shape[-1]], quant_primitives.MappingType.ASYMMETRIC
    ranges = quant_primitives.choose_qparams_affine(
        x,
        mapping,
        row,
        torch.int8,
        -128,
        127,
        scale_dtype=torch.float32,
        zero_point_dtype=torch.int8,
    )
    levels = quant_primitives.quantize_affine(x, row, *ranges, torch.int8, -128, 127)
    x = quant_primitives.dequantize_affine(levels, row, *ranges, torch.int8, -128, 127)
    return torch.nn.functional.linear(x, quant_primitives.dequantize_affine(*weight), bias)
