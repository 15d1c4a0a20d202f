"""Makes the few small cases that an artifact is validated on, with eager PyTorch's results."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from torch_artifacts.signature import Signature, UnknownAxis
from torch_artifacts.testing.cases import Call, Case, CaseFile
from torch_artifacts.testing.replay import why_unsupported
from torch_exporter.errors import ExportError
from torch_exporter.model.eager import Eager
from torch_exporter.model.user_model import UserModel
from torch_exporter.references import case_selection, samples
from torch_exporter.references.files import COMPUTED_SEED, expected_outputs
from torch_exporter.references.input_generator import InputGenerator, input_bytes
from torch_exporter.validation.rounding import SimulatedRounding, with_rounding_errors

WITH_ROUNDING = ", with rounding"  # Ends the name of a case's runs with simulated rounding.
_RUNS_WITH_ROUNDING = 3
# Low precision often flips an argmax, and each run has only an even chance of showing it.
_RUNS_FOR_DISCRETE_OUTPUTS = 10
_MAX_INPUT_BYTES = 4 * 2**20  # Of one call.
_MAX_ELEMENTS = 2**16  # Of one output.
_MAX_USER_CASES = 4
_MAX_USER_CALLS = 8  # Of one case.
# A model that returns one score per call needs several calls to show how its scores vary.
_QUANTIZED_CASES = 8
_QUANTIZED = ("int4", "int8")


def make(
    model: UserModel, signature: Signature, narrowed: Signature, reduced_precision: str | None
) -> CaseFile:
    """Returns each case, followed by its runs with simulated rounding.

    `reduced_precision` is the artifact's `precision` or `quantize`, if it has either.
    """
    eager, file = Eager(model, signature), CaseFile()
    for case in list(_inputs(model, signature, narrowed, reduced_precision in _QUANTIZED)):
        if not (calls := _run(eager, signature, case.calls, None)):
            continue
        seeds = range(_runs_with_rounding(narrowed, reduced_precision))
        runs = [
            _run(eager, signature, calls, SimulatedRounding(x, reduced_precision)) for x in seeds
        ]
        runs = [each for each in runs if len(each) == len(calls)]
        if model.spec.measures_rounding and not reduced_precision:
            calls = with_rounding_errors(calls, runs)
        file.cases += [Case(case.name, calls), *(Case(case.name + WITH_ROUNDING, x) for x in runs)]
    return file


def _runs_with_rounding(signature: Signature, reduced_precision: str | None) -> int:
    outputs = [spec for method in signature.methods.values() for spec in method.outputs]
    has_unknown_size = any(isinstance(axis, UnknownAxis) for x in outputs for axis in x.shape)
    if reduced_precision and (has_unknown_size or any("float" not in x.dtype for x in outputs)):
        return _RUNS_FOR_DISCRETE_OUTPUTS
    # A quantized artifact's float outputs get no allowance for rounding.
    return 0 if reduced_precision in _QUANTIZED else _RUNS_WITH_ROUNDING


def _run(
    eager: Eager, signature: Signature, calls: Iterable[Call], rounding: SimulatedRounding | None
) -> list[Call]:
    """Returns the calls with their outputs, up to the first that the model rejects."""
    done = []
    for call in calls:
        assert call.inputs is not None
        method, inputs = signature.methods[call.method], list(call.inputs.values())
        inputs = list(map(rounding.perturbed, inputs)) if rounding else inputs
        try:
            with rounding or contextlib.nullcontext():
                outputs = eager(method, inputs)
        except ExportError:
            break
        expected = expected_outputs(method, outputs, _MAX_ELEMENTS)
        done.append(Call(call.method, {} if rounding else call.inputs, expected))
    eager.reset()
    return done


def _inputs(
    model: UserModel, signature: Signature, narrowed: Signature, is_quantized: bool
) -> Iterator[Case]:
    """Yields the cases without outputs: calibration data if there is any, or else test cases."""
    generator, small = InputGenerator(model, signature), _with_small_typical_sizes(narrowed)

    def with_inputs(planned: Iterable[case_selection.PlannedCase]) -> Iterator[Case]:
        for each in planned:
            calls = [Call(name, generator.make(name, recipe), []) for name, recipe in each.calls]
            yield Case(each.name, calls)

    def usable(cases: Iterable[Case], most: int) -> list[Case]:
        short = (Case(each.name, each.calls[:_MAX_USER_CALLS]) for each in cases if each.calls)
        fitting = (x for x in short if not why_unsupported(x, narrowed) and _is_small(x, small))
        return list(itertools.islice(fitting, most))

    # A calibrated range clips all other data, such as the noise that an inputs function gives.
    items = samples.calibration(model, signature).cases if is_quantized else []
    if data := usable((_cropped(each, small) for each in items), _QUANTIZED_CASES):
        yield from data
        if signature.state:
            calls = [call for each in data * _MAX_USER_CALLS for call in each.calls]
            yield Case("sequence of `calibration`", calls[:_MAX_USER_CALLS])
        return
    user_cases = with_inputs(case_selection.from_user(generator))
    # An int8 tensor holds no NaN and no infinity.
    user_cases = filter(_is_finite, user_cases) if is_quantized else user_cases
    yield from usable(user_cases, _MAX_USER_CASES)
    if is_quantized:
        yield from (samples.typical_calls(generator, small, x) for x in range(_QUANTIZED_CASES))
    # These are the cases that tests use, so that `.debug` reproduces the same failure.
    generated = case_selection.generated(small, generator, first_seed=COMPUTED_SEED, maxima=True)
    yield from with_inputs(each for each in generated if "/max_" not in each.name)


def _is_small(case: Case, signature: Signature) -> bool:
    typical = {name: dim.typical for name, dim in signature.dims.items()}
    return all(
        sum(each.nbytes for each in (call.inputs or {}).values())
        <= max(_MAX_INPUT_BYTES, input_bytes(signature.methods[call.method], typical))
        for call in case.calls
    )


def _is_finite(case: Case) -> bool:
    return all(x.isfinite().all() for call in case.calls for x in (call.inputs or {}).values())


def _cropped(case: Case, signature: Signature) -> Case:
    """Returns the calls of the signature's methods, with no dim above its typical size."""
    typical, calls = {name: dim.typical for name, dim in signature.dims.items()}, []
    for call in (each for each in case.calls if each.method in signature.methods):
        assert call.inputs is not None
        inputs = {
            spec.name: x[tuple(map(slice, spec.shape_at(typical)[: x.dim()]))].clone()
            for spec in signature.methods[call.method].inputs
            for x in [call.inputs[spec.name]]
        }
        calls.append(Call(call.method, inputs, []))
    return Case(case.name, calls)


def _with_small_typical_sizes(signature: Signature) -> Signature:
    typical = {name: dim.typical for name, dim in signature.dims.items()}
    if all(input_bytes(each, typical) <= _MAX_INPUT_BYTES for each in signature.methods.values()):
        return signature
    dims = {
        name: dataclasses.replace(dim, typical=min(dim.typical, dim.min + 1))
        for name, dim in signature.dims.items()
    }
    return dataclasses.replace(signature, dims=dims)
