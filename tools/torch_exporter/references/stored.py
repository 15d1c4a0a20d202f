"""Reads committed references, and finds out whether they still describe the model."""

import dataclasses
from pathlib import Path

from torch_artifacts.errors import InputError
from torch_artifacts.tensors import check_tensors
from torch_artifacts.testing.cases import Call, CaseFile, CasesError
from torch_exporter.references import case_selection
from torch_exporter.references.input_generator import InputGenerator, digest


class _Stale(Exception):
    """A stored call no longer fits the model."""


def read(path: Path, generator: InputGenerator) -> CaseFile:
    """Returns the cases that can still run, with their inputs, and a problem for each other."""
    if not path.is_file():
        return CaseFile(problems=[f"{path.name} does not exist yet"])
    try:
        stored = CaseFile.read(path)
    except CasesError as error:
        return CaseFile(problems=[f"{path.name} cannot be read: {error}"])

    result = CaseFile(skipped={f"stored/{name}": why for name, why in stored.skipped.items()})
    for case in stored.cases:
        try:
            calls = [_runnable(call, generator) for call in case.calls]
            result.cases.append(dataclasses.replace(case, calls=calls, stored=True))
        except (_Stale, InputError) as error:
            result.problems.append(f"case '{case.name}' of {path.name} is stale: {error}")

    called = {call.method for case in stored.cases for call in case.calls}
    names = {case.name for case in stored.cases}
    absent = [f"method '{name}'" for name in generator.signature.methods if name not in called]
    absent += [
        f"'{each.name}'" for each in case_selection.from_user(generator) if each.name not in names
    ]
    result.problems += [f"{path.name} has no case for {what}" for what in absent]
    return result


def _runnable(call: Call, generator: InputGenerator) -> Call:
    """Returns the call with its inputs filled in. Raises _Stale or InputError if it is outdated."""
    method = generator.signature.methods.get(call.method)
    if not method:
        raise _Stale(f"the model no longer exports '{call.method}'")
    inputs, recipe = call.inputs, call.recipe or {}
    if "case" in recipe:
        steps = generator.user_cases(recipe["seed"]).get(recipe["case"], [])
        if [name for name, _ in steps[recipe["call"] :][:1]] != [call.method]:
            raise _Stale("`cases` no longer yields its calls")
    if inputs is None:
        for name, size in recipe.get("sizes", {}).items():
            dim = generator.signature.dims.get(name)
            if not dim or not dim.min <= size <= dim.max:
                raise _Stale(f"`dims` no longer allows {name} = {size}")
        inputs = generator.make(call.method, recipe)
        if digest(inputs) != recipe["sha256"]:
            raise _Stale("its seed no longer gives the same inputs")
    for what, had, has in (
        ("inputs", list(inputs), [spec.name for spec in method.inputs]),
        ("outputs", [each.name for each in call.outputs], [spec.name for spec in method.outputs]),
    ):
        if had != has:
            raise _Stale(f"it has the {what} {had}, but '{call.method}' has {has}")
    check_tensors(method, generator.signature.dims, list(inputs.values()))
    return dataclasses.replace(call, inputs=inputs)
