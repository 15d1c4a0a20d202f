"""Builds the two case files: the references that are committed, and the file that tests read."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch_artifacts.signature import MethodSignature, Signature
from torch_artifacts.testing.cases import Call, Case, CaseFile, Expected
from torch_artifacts.testing.replay import why_unsupported
from torch_exporter.errors import ExportError
from torch_exporter.model.case_limits import CaseLimits
from torch_exporter.model.eager import Eager
from torch_exporter.model.user_model import UserModel
from torch_exporter.references import case_selection, stored
from torch_exporter.references.case_selection import MAX_INPUT_BYTES
from torch_exporter.references.input_generator import InputGenerator, digest
from torch_exporter.validation.rounding import SimulatedRounding, with_rounding_errors

COMPUTED_SEED = 2000
_MAX_STORED_INPUT_BYTES = 128 * 2**10  # Of one call.
_MAX_STORED_ELEMENTS = 2**13  # Of one output.
_MAX_COMPUTED_ELEMENTS = 2**22


def reference_cases(model: UserModel, signature: Signature) -> CaseFile:
    """Returns the cases to commit, with large inputs and outputs reduced to keep the file small."""
    generator = InputGenerator(model, signature)
    generated = case_selection.generated(signature, generator, first_seed=1000, maxima=False)
    planned = [*generated, *case_selection.from_user(generator)]
    file = _compute(planned, generator, _MAX_STORED_ELEMENTS)
    file.cases = [Case(case.name, list(map(_compact, case.calls)), True) for case in file.cases]
    return file


def cases_for_tests(
    model: UserModel, signature: Signature, narrowed: Signature, references: Path | None
) -> CaseFile:
    """Returns the stored cases and then fresh ones, skipping those outside `narrowed`."""
    generator = InputGenerator(model, signature)
    file = stored.read(references, generator) if references else CaseFile()
    planned = []
    generated = case_selection.generated(narrowed, generator, first_seed=COMPUTED_SEED, maxima=True)
    for each in generated:
        size = each.input_bytes(signature)
        if size > MAX_INPUT_BYTES and "/max_" in each.name:
            file.skipped[f"computed/{each.name}"] = (
                f"its inputs take {size >> 20} MiB, and the limit is {MAX_INPUT_BYTES >> 20}"
            )
        else:
            planned.append(each)
    planned += case_selection.from_user(generator)
    computed = _compute(planned, generator, _MAX_COMPUTED_ELEMENTS)

    result = CaseFile(skipped=file.skipped, problems=file.problems)
    result.skipped |= {f"computed/{name}": reason for name, reason in computed.skipped.items()}
    limits = CaseLimits("the stored and the computed cases")
    for origin, cases in (("stored", file.cases), ("computed", computed.cases)):
        for case in cases:
            name = f"{origin}/{case.name}"
            if reason := why_unsupported(case, narrowed):
                result.skipped[name] = f"the artifact is narrower than its model: {reason}"
            else:
                for call in case.calls:
                    limits.count_call(_bytes_of(call))
                result.cases.append(dataclasses.replace(case, name=name))
    return result


def _compute(
    planned: Iterable[case_selection.PlannedCase], generator: InputGenerator, max_elements: int
) -> CaseFile:
    """Runs the cases in eager PyTorch, and keeps up to `max_elements` of each output."""
    eager = Eager(generator.model, generator.signature)
    file, limits = CaseFile(), CaseLimits("the cases")
    for case in planned:
        calls: list[Call] = []
        for name, recipe in case.calls:
            inputs = generator.make(name, recipe)
            method = generator.signature.methods[name]
            try:
                outputs = eager(method, list(inputs.values()))
            except ExportError as error:
                if len(calls) < case.required:
                    raise
                file.skipped[f"{case.name}, from call {len(calls) + 1}"] = (
                    f"eager PyTorch refuses it: {error.__cause__ or error}"
                )
                break
            calls.append(
                Call(name, inputs, expected_outputs(method, outputs, max_elements), recipe)
            )
            limits.count_call(_bytes_of(calls[-1]))
        eager.reset()
        if generator.model.spec.measures_rounding:
            calls = with_rounding_errors(
                calls, [_with_rounding(eager, generator, calls, max_elements)]
            )
        if calls:
            file.cases.append(Case(case.name, calls))
    return file


def _with_rounding(
    eager: Eager, generator: InputGenerator, calls: Iterable[Call], max_elements: int
) -> list[Call]:
    """Makes the calls again, with simulated rounding errors."""
    rounding, done = SimulatedRounding(seed=0), []
    for call in calls:
        assert call.inputs is not None
        method = generator.signature.methods[call.method]
        with rounding:
            outputs = eager(method, list(call.inputs.values()))
        done.append(Call(call.method, None, expected_outputs(method, outputs, max_elements)))
    eager.reset()
    return done


def expected_outputs(
    method: MethodSignature, outputs: Iterable[Any], max_elements: int
) -> list[Expected]:
    pairs = zip(method.outputs, outputs, strict=True)
    return [Expected.of(spec.name, each, max_elements=max_elements) for spec, each in pairs]


def _bytes_of(call: Call) -> int:
    outputs = (x for each in call.outputs for x in (each.values, each.indices) if x is not None)
    return sum(tensor.nbytes for tensor in (*(call.inputs or {}).values(), *outputs))


def _compact(call: Call) -> Call:
    """Replaces a call's large inputs by their digest, since the recipe can make them again."""
    assert call.inputs is not None and call.recipe is not None
    if sum(tensor.nbytes for tensor in call.inputs.values()) <= _MAX_STORED_INPUT_BYTES:
        return call
    recipe = {**call.recipe, "sha256": digest(call.inputs)}
    return dataclasses.replace(call, inputs=None, recipe=recipe)
