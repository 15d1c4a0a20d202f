"""Builds the two case files: the references that are committed, and the file that tests read."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from torch_artifacts.signature import Signature
from torch_artifacts.testing.cases import Call, Case, CaseFile, Expected
from torch_artifacts.testing.replay import why_outside
from torch_exporter.errors import ExportError
from torch_exporter.model.case_limits import CaseLimits
from torch_exporter.model.eager import Eager
from torch_exporter.model.user_model import UserModel
from torch_exporter.references import plan, stored
from torch_exporter.references.recipes import InputMaker, digest

COMPUTED_SEED = 2000
_MAX_STORED_INPUT_BYTES = 128 * 2**10  # Of one call.
_MAX_STORED_ELEMENTS = 2**13  # Of one output.
_MAX_COMPUTED_ELEMENTS = 2**22


def to_store(model: UserModel, signature: Signature) -> CaseFile:
    """Returns the cases to commit, with large inputs and outputs reduced to keep the file small."""
    maker = InputMaker(model, signature)
    generated = plan.generated(signature, maker, first_seed=1000, maxima=False)
    planned = [*generated, *plan.from_user(maker)]
    file = _compute(planned, maker, _MAX_STORED_ELEMENTS)
    file.cases = [Case(case.name, list(map(_compact, case.calls)), True) for case in file.cases]
    return file


def to_test(
    model: UserModel, signature: Signature, narrowed: Signature, references: Path | None
) -> CaseFile:
    """Returns the stored cases and then fresh ones, skipping those outside `narrowed`."""
    maker = InputMaker(model, signature)
    file = stored.read(references, signature, maker) if references else CaseFile()
    planned = []
    for each in plan.generated(narrowed, maker, first_seed=COMPUTED_SEED, maxima=True):
        size = each.input_bytes(signature)
        if size > plan.LARGEST_INPUTS and "/max_" in each.name:
            file.skipped[f"computed/{each.name}"] = (
                f"its inputs take {size >> 20} MiB, and the limit is {plan.LARGEST_INPUTS >> 20}"
            )
        else:
            planned.append(each)
    planned += plan.from_user(maker)
    computed = _compute(planned, maker, _MAX_COMPUTED_ELEMENTS)

    result = CaseFile(skipped=file.skipped, problems=file.problems)
    result.skipped |= {f"computed/{name}": reason for name, reason in computed.skipped.items()}
    limits = CaseLimits("the stored and the computed cases")
    for origin, cases in (("stored", file.cases), ("computed", computed.cases)):
        for case in cases:
            name = f"{origin}/{case.name}"
            if reason := why_outside(case, narrowed):
                result.skipped[name] = f"the artifact is narrower than its model: {reason}"
            else:
                for call in case.calls:
                    limits.count_call(_bytes_of(call))
                result.cases.append(dataclasses.replace(case, name=name))
    return result


def _compute(planned: Iterable[plan.PlannedCase], maker: InputMaker, max_elements: int) -> CaseFile:
    """Runs the cases in eager PyTorch, and keeps up to `max_elements` of each output."""
    eager = Eager(maker.model, maker.signature)
    file, limits = CaseFile(), CaseLimits("the cases")
    for case in planned:
        calls: list[Call] = []
        for name, recipe in case.calls:
            inputs = maker.make(name, recipe)
            method = maker.signature.methods[name]
            try:
                outputs = eager(method, list(inputs.values()))
            except ExportError as error:
                if len(calls) < case.required:
                    raise
                file.skipped[f"{case.name}, from call {len(calls) + 1}"] = (
                    f"eager PyTorch refuses it: {error.__cause__ or error}"
                )
                break
            pairs = zip(method.outputs, outputs, strict=True)
            expected = [Expected.of(spec.name, each, most=max_elements) for spec, each in pairs]
            calls.append(Call(name, inputs, expected, recipe))
            limits.count_call(_bytes_of(calls[-1]))
        eager.reset()
        if calls:
            file.cases.append(Case(case.name, calls))
    return file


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
