"""Chooses samples of an operator from PyTorch's OpInfo database, and varies their values."""

import dataclasses
import itertools
import random
import warnings
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from torch_artifacts.tensors import DTYPES

# Their results are uninitialized memory.
_UNDEFINED = ("empty", "new_empty", "resize_")
OPERATORS = {
    each.full_name: each
    for each in op_db
    if each.supported_dtypes("cpu") and not each.name.startswith(_UNDEFINED)
}
SWEPT_DTYPES = ("float32", "float16", "int64", "bool")
_MOST_CANDIDATES = 200
_MOST_ELEMENTS = 20_000


@dataclasses.dataclass(frozen=True)
class Sample:
    """One call of an operator. Its tensors become a model's inputs, and the rest is compiled in."""

    operator: Any
    dtype: str
    leaves: list
    structure: Any
    dynamic_axes: tuple = ()  # For each tensor, the axes that follow the sample's dim.
    sizes: tuple = ()  # The smallest and the largest size of that dim.
    # Whether its other floats are weights, which back ends pack and have other kernels for.
    has_weights: bool = False

    def is_weight(self, position):
        """Returns whether the tensor at this position in `tensors()` is a weight."""
        tensor = [each for each in self.leaves if isinstance(each, torch.Tensor)][position]
        is_dynamic = self.sizes and self.dynamic_axes[position]
        return self.has_weights and position > 0 and tensor.is_floating_point() and not is_dynamic

    def tensors(self, size=None):
        tensors = [each for each in self.leaves if isinstance(each, torch.Tensor)]
        for index, axes in enumerate(self.dynamic_axes if size else ()):
            for axis in axes:
                tensors[index] = tensors[index].narrow(axis, 0, size)
        return [each.clone(memory_format=torch.contiguous_format) for each in tensors]

    def __call__(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        first, args, kwargs = self.structure.unflatten(leaves)
        result = self.operator.op(first, *args, **kwargs)
        results = [each for each in pytree.tree_leaves(result) if isinstance(each, torch.Tensor)]
        # An artifact returns only real tensors.
        return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in results]

    def eager(self, tensors):
        """Returns the results, or None if eager PyTorch refuses the tensors."""
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                return self([each.clone() for each in tensors])
        except Exception:
            return None

    def __str__(self):
        def spelt(leaf):
            if not isinstance(leaf, torch.Tensor):
                return leaf
            return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"

        dynamic = f", axes {self.dynamic_axes} in {self.sizes}" if self.sizes else ""
        weights = ", with weights" if self.has_weights else ""
        text = f"{self.structure.unflatten(map(spelt, self.leaves))}{dynamic}{weights}"
        return text.replace("'", "")


def choose(name, seed):
    """Returns up to four samples in float32 and one in each other dtype, some of them dynamic."""
    rng, chosen = random.Random(f"{name} {seed}"), []
    for dtype in SWEPT_DTYPES:
        candidates = _candidates(OPERATORS[name], dtype, rng)
        wanted = [True, False, False, False] if dtype == "float32" else [rng.random() < 0.5]
        for is_dynamic, sample in zip(wanted, candidates, strict=False):
            sample = dataclasses.replace(sample, has_weights=len(chosen) % 2 == seed % 2)
            chosen.append((is_dynamic and _made_dynamic(sample, rng)) or sample)
    return chosen


def _candidates(operator, dtype, rng):
    """Yields samples in random order, except that scalars and empty tensors rarely come first."""
    if DTYPES[dtype] not in operator.supported_dtypes("cpu"):
        return
    torch.manual_seed(rng.randrange(2**31))
    samples = []
    generated = operator.sample_inputs("cpu", DTYPES[dtype], set_seed=False)
    for each in itertools.islice(generated, _MOST_CANDIDATES):
        flat = pytree.tree_flatten((each.input, each.args, each.kwargs))
        samples.append(Sample(operator, dtype, *flat))

    def rank(sample):
        tensors = [each for each in sample.leaves if isinstance(each, torch.Tensor)]
        return rng.random() + 0.7 * any(each.numel() < 2 for each in tensors[:1])

    for sample in sorted(samples, key=rank):
        tensors = [each for each in sample.leaves if isinstance(each, torch.Tensor)]
        is_dense = all(each.layout is torch.strided for each in tensors)
        is_small = sum(each.numel() for each in tensors) <= _MOST_ELEMENTS
        if is_dense and is_small and sample.eager(sample.tensors()):
            yield sample


def _made_dynamic(sample, rng):
    """Lets all axes of one length shrink together, for as long as eager PyTorch accepts that."""
    shapes = [each.shape for each in sample.tensors()]
    lengths = sorted({length for shape in shapes[:1] for length in shape if length > 2})
    rng.shuffle(lengths)
    ranks = [each.dim() for each in sample.eager(sample.tensors())]
    for length in lengths:
        axes = tuple(tuple(i for i, n in enumerate(shape) if n == length) for shape in shapes)
        dynamic, smallest = dataclasses.replace(sample, dynamic_axes=axes), length
        while smallest > max(length - 32, 1):
            results = sample.eager(dynamic.tensors(smallest - 1))
            if not results or [each.dim() for each in results] != ranks:
                break
            smallest -= 1
        if smallest < length:
            return dataclasses.replace(dynamic, sizes=(smallest, length))
    return None


def _sprinkled(*values):
    def vary(tensor, generator):
        if not tensor.is_floating_point():
            return tensor
        draws = torch.randint(5 * len(values), tensor.shape, generator=generator)
        for number, value in enumerate(values):
            tensor = tensor.masked_fill(draws == number, value)
        return tensor

    return vary


def _with_ties(tensor, generator):
    """Few distinct values, among them zeros and the halves at which rounding is a tie."""
    if tensor.dtype is torch.bool:
        return torch.full_like(tensor, bool(torch.randint(2, (), generator=generator)))
    draws = torch.randint(-2, 4, tensor.shape, generator=generator)
    return (draws / 2 if tensor.is_floating_point() else draws).to(tensor.dtype)


def _with_offset(tensor, _):
    offsets = {torch.float32: 1000, torch.float16: 100, torch.int64: 2**40}
    return tensor + offsets[tensor.dtype] if tensor.dtype in offsets else tensor


VARIATIONS = {
    "NaN": _sprinkled(torch.nan),
    "infinities": _sprinkled(torch.inf, -torch.inf),
    "ties": _with_ties,
    "a large offset": _with_offset,
}


def varied(sample, variation):
    """Changes the first tensor. Ties also reach the other floats, so that they tie with it."""
    generator = torch.Generator().manual_seed(0)
    return [
        VARIATIONS[variation](each, generator)
        if index == 0
        or (variation == "ties" and each.is_floating_point() and not sample.is_weight(index))
        else each
        for index, each in enumerate(sample.tensors())
    ]
