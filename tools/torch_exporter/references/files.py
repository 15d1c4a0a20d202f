"""The two files of cases: the one that is committed, and the one that tests read."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from torch_artifacts.signature import Signature
from torch_artifacts.testing.cases import Call, Case, CaseFile, Expected
from torch_artifacts.testing.replay import why_outside
from torch_exporter.errors import ExportError
from torch_exporter.model.budget import Budget
from torch_exporter.model.eager import Eager
from torch_exporter.model.user_model import UserModel
from torch_exporter.references import plan, stored
from torch_exporter.references.recipes import InputMaker, digest

COMPUTED_SEED = 2000
_LARGEST_STORED_INPUTS = 128 * 2**10  # In bytes, for one call.
_MOST_STORED_ELEMENTS = 2**13  # Of one output.
_MOST_COMPUTED_ELEMENTS = 2**22


def to_store(model: UserModel, signature: Signature) -> CaseFile:
    maker = InputMaker(model, signature)
    planned = [
        *plan.generated(signature, maker, first_seed=1000, maxima=False),
        *plan.from_user(maker),
    ]
    file = _compute(planned, model, signature, maker, _MOST_STORED_ELEMENTS)
    file.cases = [Case(case.name, list(map(_compact, case.calls)), True) for case in file.cases]
    return file


def to_test(
    model: UserModel, signature: Signature, narrowed: Signature, references: Path | None
) -> CaseFile:
    """Stored cases, then fresh ones, less the calls that the `narrowed` artifact does not take."""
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
    computed = _compute(planned, model, signature, maker, _MOST_COMPUTED_ELEMENTS)

    result = CaseFile(skipped=file.skipped, problems=file.problems)
    result.skipped |= {f"computed/{name}": reason for name, reason in computed.skipped.items()}
    budget = Budget("the stored and the computed cases")
    for origin, cases in (("stored", file.cases), ("computed", computed.cases)):
        for case in cases:
            name = f"{origin}/{case.name}"
            if reason := why_outside(case, narrowed):
                result.skipped[name] = f"the artifact is narrower than its model: {reason}"
            else:
                for call in case.calls:
                    budget.spend(_bytes_of(call))
                result.cases.append(dataclasses.replace(case, name=name))
    return result


def _compute(
    planned: Iterable[plan.Planned],
    model: UserModel,
    signature: Signature,
    maker: InputMaker,
    most_elements: int,
) -> CaseFile:
    eager = Eager(model, signature)
    file, budget = CaseFile(), Budget("the cases")
    for case in planned:
        calls: list[Call] = []
        for name, recipe in case.calls:
            inputs = maker.make(name, recipe)
            method = signature.methods[name]
            try:
                outputs = eager(method, list(inputs.values()))
            except ExportError as error:
                if len(calls) < case.required:
                    raise
                file.skipped[f"{case.name}, from call {len(calls) + 1}"] = (
                    f"eager PyTorch refuses it: {error.__cause__ or error}"
                )
                break
            expected = [
                Expected.of(spec.name, output, most=most_elements)
                for spec, output in zip(method.outputs, outputs, strict=True)
            ]
            calls.append(Call(name, inputs, expected, recipe))
            budget.spend(_bytes_of(calls[-1]))
        eager.reset()
        if calls:
            file.cases.append(Case(case.name, calls))
    return file


def _bytes_of(call: Call) -> int:
    outputs = (x for each in call.outputs for x in (each.values, each.indices) if x is not None)
    return sum(tensor.nbytes for tensor in (*(call.inputs or {}).values(), *outputs))


def _compact(call: Call) -> Call:
    assert call.inputs is not None and call.recipe is not None
    if sum(tensor.nbytes for tensor in call.inputs.values()) <= _LARGEST_STORED_INPUTS:
        return call
    recipe = {**call.recipe, "sha256": digest(call.inputs)}
    return dataclasses.replace(call, inputs=None, recipe=recipe)
