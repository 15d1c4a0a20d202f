"""Makes the few small cases that an artifact is validated on, with eager PyTorch's results."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from torch_artifacts.signature import Signature
from torch_artifacts.testing.cases import Call, Case, CaseFile, Expected
from torch_artifacts.testing.replay import why_outside
from torch_exporter.errors import ExportError
from torch_exporter.model.eager import Eager
from torch_exporter.model.user_model import UserModel
from torch_exporter.references import plan, samples
from torch_exporter.references.files import COMPUTED_SEED
from torch_exporter.references.recipes import InputMaker, input_bytes
from torch_exporter.validation.rounding import SimulatedRounding

WITH_ROUNDING = ", with rounding"  # Ends the name of a case's runs with simulated rounding.
_RUNS_WITH_ROUNDING = 3
# A narrow type often flips an argmax, and one run in two misses that.
_RUNS_FOR_COARSE_INTEGERS = 10
_LARGEST_INPUTS = 4 * 2**20  # In bytes, for one call.
_MOST_ELEMENTS = 2**16  # Of one output.
_MOST_OWN_CASES = 4
_MOST_OWN_CALLS = 8  # Of one case.
# A model with one score for each call must show how those scores vary.
_QUANTIZED_DRAWS = 8


def make(
    model: UserModel, signature: Signature, narrowed: Signature, narrowed_to: str | None
) -> CaseFile:
    """Returns each case, followed by its runs with simulated rounding.

    `narrowed_to` is the artifact's `precision` or `quantize`, if it has either.
    """
    eager, file = Eager(model, signature), CaseFile()
    for case in list(_inputs(model, signature, narrowed, narrowed_to == "int8")):
        if not (calls := _run(eager, signature, case.calls, None)):
            continue
        file.cases.append(Case(case.name, calls))
        for seed in range(_runs_with_rounding(narrowed, narrowed_to)):
            rounded = _run(eager, signature, calls, SimulatedRounding(seed, narrowed_to))
            if len(rounded) == len(calls):
                file.cases.append(Case(case.name + WITH_ROUNDING, rounded))
    return file


def _runs_with_rounding(signature: Signature, narrowed_to: str | None) -> int:
    outputs = [spec for method in signature.methods.values() for spec in method.outputs]
    if narrowed_to and any(None in x.shape or "float" not in x.dtype for x in outputs):
        return _RUNS_FOR_COARSE_INTEGERS
    # Rounding excuses no float of a quantized artifact.
    return 0 if narrowed_to == "int8" else _RUNS_WITH_ROUNDING


def _run(
    eager: Eager, signature: Signature, calls: Iterable[Call], rounding: SimulatedRounding | None
) -> list[Call]:
    """Returns the calls with their outputs, up to the first that the model refuses."""
    done = []
    for call in calls:
        assert call.inputs is not None
        method, inputs = signature.methods[call.method], list(call.inputs.values())
        try:
            if rounding:
                inputs = list(map(rounding.perturbed, inputs))
                with rounding:
                    outputs = eager(method, inputs)
            else:
                outputs = eager(method, inputs)
        except ExportError:
            break
        expected = [
            Expected.of(spec.name, each, most=_MOST_ELEMENTS)
            for spec, each in zip(method.outputs, outputs, strict=True)
        ]
        done.append(Call(call.method, {} if rounding else call.inputs, expected))
    eager.reset()
    return done


def _inputs(
    model: UserModel, signature: Signature, narrowed: Signature, is_quantized: bool
) -> Iterator[Case]:
    maker, small = InputMaker(model, signature), _with_small_typical_sizes(narrowed)

    def made(planned: Iterable[plan.Planned]) -> Iterator[Case]:
        for each in planned:
            calls = [Call(name, maker.make(name, recipe), []) for name, recipe in each.calls]
            yield Case(each.name, calls)

    def usable(cases: Iterable[Case], most: int) -> list[Case]:
        short = (Case(each.name, each.calls[:_MOST_OWN_CALLS]) for each in cases if each.calls)
        fitting = (x for x in short if not why_outside(x, narrowed) and _is_small(x, small))
        return list(itertools.islice(fitting, most))

    # A calibrated range clips all other data, such as the noise that an inputs function gives.
    items = samples.calibration(model, signature).cases if is_quantized else []
    if data := usable((_cropped(each, small) for each in items), _QUANTIZED_DRAWS):
        yield from data
        if signature.state:
            calls = [call for each in data * _MOST_OWN_CALLS for call in each.calls]
            yield Case("sequence of `calibration`", calls[:_MOST_OWN_CALLS])
        return
    own = made(plan.from_user(maker))
    # An int8 tensor holds no NaN and no infinity.
    yield from usable(filter(_is_finite, own) if is_quantized else own, _MOST_OWN_CASES)
    if is_quantized:
        yield from (samples.typical_calls(maker, small, x) for x in range(_QUANTIZED_DRAWS))
    # The tests' own cases, so that `.debug` meets the same fault.
    generated = plan.generated(small, maker, first_seed=COMPUTED_SEED, maxima=True)
    yield from made(each for each in generated if "/max_" not in each.name)


def _is_small(case: Case, signature: Signature) -> bool:
    typical = {name: dim.typical for name, dim in signature.dims.items()}
    return all(
        sum(each.nbytes for each in (call.inputs or {}).values())
        <= max(_LARGEST_INPUTS, input_bytes(signature.methods[call.method], typical))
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
            spec.name: call.inputs[spec.name][tuple(map(slice, spec.shape_at(typical)))].clone()
            for spec in signature.methods[call.method].inputs
        }
        calls.append(Call(call.method, inputs, []))
    return Case(case.name, calls)


def _with_small_typical_sizes(signature: Signature) -> Signature:
    typical = {name: dim.typical for name, dim in signature.dims.items()}
    if all(input_bytes(each, typical) <= _LARGEST_INPUTS for each in signature.methods.values()):
        return signature
    dims = {
        name: dataclasses.replace(dim, typical=min(dim.typical, dim.min + 1))
        for name, dim in signature.dims.items()
    }
    return dataclasses.replace(signature, dims=dims)
