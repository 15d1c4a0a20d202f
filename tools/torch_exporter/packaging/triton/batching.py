"""Finds whether requests may share a batch, which needs each item's result to be its own."""

from collections.abc import Iterator, Sequence

import torch

from torch_artifacts.signature import Axis, MethodSignature, Signature
from torch_exporter.errors import ExportError
from torch_exporter.model.eager import Eager
from torch_exporter.references.input_generator import InputGenerator, input_bytes

_SEED = 5000
_LARGE_BATCH = 64
_MOST_INPUT_BYTES = 2**26
_MASK_VALUE = 1e4
# Relative to an output's largest element. Kernels sum in another order for another batch size.
_TOLERANCE_AT_ONE_SIZE, _TOLERANCE_ACROSS_SIZES = 1e-5, 1e-3


class NotBatchable(Exception):
    """Its message says why."""


def largest_batch(signature: Signature, generator: InputGenerator, eager: Eager) -> int:
    """Returns how many items requests may add up to, or raises NotBatchable."""
    name = _batch_dim(signature)
    for method in signature.methods.values():
        for sizes in _sizes_to_try(signature, method, name):
            _require_independent_items(signature, name, sizes, method, generator, eager)
    return signature.dims[name].max


def _sizes_to_try(signature: Signature, method: MethodSignature, dim: str) -> list[dict[str, int]]:
    """Returns typical sizes of the other dims, for each side of any branch on a size."""
    found = []
    for dims in ({}, *(each.dims for each in method.variants)):
        sizes = {x: each.typical for x, each in {**signature.dims, **dims}.items() if x != dim}
        if sizes not in found:
            found.append(sizes)
    return found


def _batch_dim(signature: Signature) -> str:
    if signature.state:
        raise NotBatchable("the model has state")
    methods = signature.methods.values()
    specs = [spec for method in methods for spec in (*method.inputs, *method.outputs)]
    first = specs[0].shape[0] if specs[0].shape and all(x.inputs for x in methods) else None
    for spec in specs:
        if not isinstance(first, Axis) or spec.shape[:1] != (Axis(first.dim),):
            raise NotBatchable(f"'{spec.name}' does not start with a batch dim that all share")
        if spec.optional:
            raise NotBatchable(f"'{spec.name}' is optional")
        # Any other kind of axis may follow the batch or its values.
        others = spec.shape[1:]
        if not all(isinstance(x, int) or getattr(x, "dim", first.dim) != first.dim for x in others):
            raise NotBatchable(f"another axis of '{spec.name}' may depend on the batch")
    assert isinstance(first, Axis)
    if signature.dims[first.dim].min > 1 or signature.dims[first.dim].max == 1:
        raise NotBatchable(f"the dim '{first.dim}' does not range from 1 to more")
    return first.dim


def _require_independent_items(
    signature: Signature,
    dim: str,
    sizes: dict[str, int],
    method: MethodSignature,
    generator: InputGenerator,
    eager: Eager,
) -> None:
    """Runs one item alone, in batches of several sizes, and between unlike neighbours."""
    most = signature.dims[dim].max

    def draw(batch: int, seed: int) -> list[torch.Tensor]:
        recipe = {"seed": _SEED + seed, "sizes": sizes | {dim: batch}, "vary": True}
        return list(generator.make(method.name, recipe).values())

    def result_among(others: Sequence[torch.Tensor], place: int) -> list[torch.Tensor]:
        inputs = [
            torch.cat([x[:place], y, x[place + 1 :]]) for x, y in zip(others, item, strict=True)
        ]
        return [each[place] for each in eager(method, inputs)]

    def require_same(got: list[torch.Tensor], want: list[torch.Tensor], tolerance: float) -> None:
        for spec, first, second in zip(method.outputs, got, want, strict=True):
            if not _is_close(first, second, tolerance):
                raise NotBatchable(f"an item's '{spec.name}' depends on the rest of its batch")

    item, few = draw(1, 0), min(3, most)
    alone = [each[0] for each in eager(method, item)]
    for batch in sorted({min(most, _LARGE_BATCH), *(x.dims[dim].min for x in method.variants)}):
        if batch and input_bytes(method, sizes | {dim: batch}) <= _MOST_INPUT_BYTES:
            require_same(result_among(draw(batch, 1), batch - 1), alone, _TOLERANCE_ACROSS_SIZES)
    for place in range(few):
        usual = result_among(draw(few, 1), place)
        require_same(usual, alone, _TOLERANCE_ACROSS_SIZES)
        for others in _unusual(draw(few, 2)):
            try:
                got = result_among(others, place)
            except ExportError:
                continue  # The model refuses them, and then Triton runs the requests apart.
            require_same(got, usual, _TOLERANCE_AT_ONE_SIZE)


def _unusual(inputs: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Yields the inputs, and then with each one changed so as to move a sum or a maximum."""
    yield list(inputs)
    for index, x in enumerate(inputs):
        changed = [torch.zeros_like(x), torch.ones_like(x)]
        if x.is_floating_point():
            changed += [x.abs() * 1e4, x.abs() * -1e4, x * torch.nan]
        yield from ([*inputs[:index], each, *inputs[index + 1 :]] for each in changed)


def _is_close(got: torch.Tensor, want: torch.Tensor, tolerance: float) -> bool:
    if not want.is_floating_point() or not want.numel():
        return torch.equal(got, want)
    if tolerance == _TOLERANCE_ACROSS_SIZES:
        tolerance = max(tolerance, 8 * torch.finfo(want.dtype).eps)
    # A score that a mask has made huge must not hide the differences among the others.
    largest = float(torch.where(want.abs() < _MASK_VALUE, want.abs(), 0).max())
    return torch.allclose(
        got.double(), want.double(), rtol=tolerance, atol=tolerance * largest, equal_nan=True
    )
