"""Compares an output with its reference. The C++ testing/compare.cc follows the same rules."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy

from torch_artifacts.arrays import Array
from torch_artifacts.signature import Signature, dtype_name
from torch_artifacts.testing.cases import Expected

# Reordered sums in a deep network cost float32 about 1e-5. The half types lose a few units in the
# last place, since eager rounds after each operator and compilers do not. TF32 has float16's
# 10 bits.
DEFAULT_RTOL = {"float64": 1e-9, "float32": 1e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}
ROUNDING_MARGIN = 4  # An artifact's error may be this many times that from simulated rounding.
# For each `quantize`: the least cosine, and the greatest RMS and std of the errors relative to the
# values'. int8 can put large errors in single elements, but barely changes the output's direction.
# Cosine similarity ignores scale, which the RMS limits, and the order of scores with a large common
# offset, which the std limits. int4 moves that offset of a language model's logits by as much as
# their size, and so has no least cosine.
_QUANTIZED_LIMITS = {"int8": (0.99, 0.2, 0.5), "int4": (-math.inf, 2.0, 0.8)}
_MIN_SAMPLE_SIZE = 4  # Fewer values may be near each other, or near zero, by chance.

_Setting = float | Mapping[str, float] | None


@dataclasses.dataclass(frozen=True)
class Tolerances:
    """Each setting is one value, values by output name, or None for the default."""

    precision: str
    rtol: _Setting = None
    atol: _Setting = None
    min_cosine: _Setting = None
    quantize: str | None = None

    def problem_with(self, signature: Signature) -> str | None:
        """Returns an error if a setting names an unknown output, which would go unnoticed."""
        settings = (self.rtol, self.atol, self.min_cosine)
        named = {name for each in settings if isinstance(each, Mapping) for name in each}
        outputs = {spec.name for method in signature.methods.values() for spec in method.outputs}
        if named <= outputs:
            return None
        return (
            f"a tolerance names the output '{min(named - outputs)}', but the outputs are "
            f"{', '.join(sorted(outputs))}"
        )


@numpy.errstate(all="ignore")
def mismatch(actual: Any, expected: Expected, tolerances: Tolerances) -> str | None:
    """Returns what is wrong with the output, or None if it is within tolerance."""
    if actual.dtype != expected.values.dtype:
        return f"dtype is {dtype_name(actual.dtype)}, expected {dtype_name(expected.values.dtype)}"
    if list(actual.shape) != expected.shape:
        return f"shape is {list(actual.shape)}, expected {expected.shape}"
    got, want = _as_array(at_stored_positions(actual, expected)), _as_array(expected.values)
    is_float = want.dtype == numpy.float64

    def report(wrong: Array, worst: int) -> str:
        flat = worst if expected.indices is None else int(expected.indices[worst])
        position = [int(index) for index in numpy.unravel_index(flat, expected.shape or [1])]
        format_spec = ".9g" if is_float else "d"
        return (
            f"{int(wrong.sum())} of {len(want)} elements differ; the worst, at "
            f"{position[: len(expected.shape)]}, is {got[worst].item():{format_spec}}, "
            f"expected {want[worst].item():{format_spec}}"
        )

    # Integers, booleans, NaN and infinity have no tolerance.
    approximate = numpy.isfinite(got) & numpy.isfinite(want) & is_float
    wrong = ~approximate & (got != want) & ~(numpy.isnan(got) & numpy.isnan(want))
    if wrong.any():
        return report(wrong, int(wrong.argmax())) + " (must match exactly)"
    if not approximate.any():
        return None
    got64, want64 = (numpy.where(approximate, each, 0) for each in (got, want))

    rtol, atol, min_cosine = (
        _for_output(each, expected.name)
        for each in (tolerances.rtol, tolerances.atol, tolerances.min_cosine)
    )
    if tolerances.quantize and (rtol, atol, min_cosine) == (None, None, None):
        return _quantization_problem(got64[approximate], want64[approximate], tolerances.quantize)
    if min_cosine is not None:
        return _cosine_problem(got64, want64, min_cosine)

    default = DEFAULT_RTOL[tolerances.precision]
    rtol = default if rtol is None else rtol
    if atol is None:
        atol = max(default * _atol_scale(want64), ROUNDING_MARGIN * expected.rounding_error)
    error = abs(got64 - want64)
    allowed = atol + rtol * abs(want64)
    wrong = error > allowed
    if not wrong.any():
        return None
    worst = int((error - allowed).argmax())
    return (
        f"{report(wrong, worst)} (error {error[worst]:.3g}, tolerance {allowed[worst]:.3g} "
        f"from rtol {rtol:.3g} and atol {atol:.3g})"
    )


@numpy.errstate(all="ignore")
def distance(actual: Any, expected: Expected) -> tuple[float, float] | None:
    """Returns the largest error and the cosine, or None if a shape, NaN or infinity differs."""
    if list(actual.shape) != expected.shape:
        return None
    pair = at_stored_positions(actual, expected), expected.values
    got, want = (_as_array(each).astype(numpy.float64) for each in pair)
    finite = numpy.isfinite(got) & numpy.isfinite(want)
    if not numpy.array_equal(got[~finite], want[~finite], equal_nan=True):
        return None
    got, want = got[finite], want[finite]
    return float(abs(got - want).max()) if len(got) else 0.0, _cosine(got, want)


def at_stored_positions(actual: Any, expected: Expected) -> Any:
    """Returns the elements that correspond to `expected.values`."""
    flat = actual.reshape(-1)
    return flat if expected.indices is None else flat[expected.indices]


def _as_array(values: Any) -> Array:
    """Returns a torch tensor or an array as an array, in float64 if it holds floats."""
    is_float = "float" in dtype_name(values.dtype)
    if isinstance(values, numpy.ndarray):
        return values.astype(numpy.float64) if is_float else values
    array: Array = (values.double() if is_float else values).numpy(force=True)
    return array


def _for_output(setting: _Setting, name: str) -> float | None:
    return setting.get(name) if isinstance(setting, Mapping) else setting


def _atol_scale(values: Array) -> float:
    """Returns a factor that shrinks atol for small outputs, where a fixed one accepts anything.

    It is at most 1, or a mask of -1e9 would excuse errors in the other elements.
    """
    magnitudes = abs(values[values != 0])
    middle = (len(magnitudes) - 1) // 2
    return min(1.0, float(numpy.partition(magnitudes, middle)[middle])) if middle >= 0 else 1.0


def _quantization_problem(got: Array, want: Array, quantize: str) -> str | None:
    min_cosine, max_rms_ratio, max_std_ratio = _QUANTIZED_LIMITS[quantize]
    if problem := _cosine_problem(got, want, min_cosine):
        return problem
    is_few = len(want) < _MIN_SAMPLE_SIZE
    error, rms = (float(numpy.square(each).mean()) ** 0.5 for each in (got - want, want))
    if error > max_rms_ratio * max(rms, is_few):
        return f"errors are about {error:.3g}, on values of about {rms:.3g}"
    error, std = (float(each.std()) for each in (got - want, want))
    if not is_few and want.min() < want.max() and error > max_std_ratio * std:
        return f"errors vary by {error:.3g} and the values by {std:.3g}, so their order is lost"
    return None


def _cosine_problem(got: Array, want: Array, minimum: float) -> str | None:
    cosine = _cosine(got, want)
    return None if cosine >= minimum else f"cosine is {cosine:.9g}, below {minimum:.9g}"


def _cosine(first: Array, second: Array) -> float:
    norms = float(numpy.linalg.norm(first) * numpy.linalg.norm(second))
    return float(first.dot(second)) / norms if norms else float((first == second).all())
