"""Bisects a method to find the shortest prefix that gives wrong results when it is compiled.

Only the method's final results are compared, with the tests' tolerances. Intermediate values have
no tolerance that would tell a bug from rounding.
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch.fx import Node

from torch_artifacts import Artifact
from torch_artifacts.testing.cases import Call, Case, Expected
from torch_artifacts.testing.compare import mismatch
from torch_exporter.backends.variants import Plan
from torch_exporter.capture.narrowing import narrow
from torch_exporter.debugging.debugged_model import DebuggedModel
from torch_exporter.debugging.prefixes import PureMethod
from torch_exporter.debugging.runner import Failure
from torch_exporter.errors import ExportError

_Tensors = Sequence[torch.Tensor]
_ALL = ""  # This key stands for every result, when a call raises or crashes.
_MAX_SKIPPED = 8  # Bisection stops after this many prefixes that do not compile.


@dataclasses.dataclass(frozen=True)
class Fault:
    method: PureMethod
    arguments: _Tensors
    call_number: int
    suspects: Sequence[Node]  # Several, if no prefix between them compiles.
    symptom: str


def find(model: DebuggedModel, case: Case, say: Callable[[str], None]) -> Fault | None:
    """Returns the operator at fault in a failing case, or None if each call is right by itself."""
    calls = list(model.pure_calls(case))
    request, found = model.request, []
    for name in dict.fromkeys(name for name, _ in calls):
        method = PureMethod(request.graph, Plan(request.model_signature).for_back_end(), name)
        numbers = [number for number, call in enumerate(calls) if call[0] == name]
        errors = _check_prefix(model, method, len(method.operators), [calls[n][1] for n in numbers])
        found += [(n, method, wrong) for n, wrong in zip(numbers, errors, strict=False) if wrong]
    if not found:
        return None
    # A wrong output takes priority over wrong state, which no test compares.
    number, method, wrong = min(found, key=lambda x: (x[2].keys() <= set(x[1].writes), x[0]))
    watched = wrong.keys() - set(method.writes) or wrong.keys()
    arguments, symptom = calls[number][1], wrong[min(watched)]

    # The first `good` operators compile correctly, and the first `bad` do not.
    good, bad, skipped = 0, len(method.operators), set[int]()
    while (counts := set(range(good + 1, bad)) - skipped) and len(skipped) < _MAX_SKIPPED:
        count = min(sorted(counts), key=lambda each: abs(2 * each - good - bad))
        try:
            (wrong,) = _check_prefix(model, method, count, [arguments])
        except ExportError:
            skipped.add(count)
            verdict = "cannot be compiled alone"
        else:
            problems = [wrong[x] for x in wrong if x in watched or _ALL in (x, *watched)]
            good, bad, symptom = (good, count, problems[0]) if problems else (count, bad, symptom)
            verdict = "wrong" if problems else "right"
        say(f"  the first {count} of {len(method.operators)} operators: {verdict}")
    return Fault(method, arguments, number + 1, method.operators[good:bad], symptom)


def _check_prefix(
    model: DebuggedModel, method: PureMethod, count: int, calls: Sequence[_Tensors]
) -> list[dict[str, str]]:
    """Returns each call's mismatches by result name, with the first `count` operators compiled."""
    prefix = method.prefix(count)
    if not prefix.results:
        return [{} for _ in calls]
    (signature,) = prefix.signature.methods.values()

    def as_case(arguments: _Tensors) -> Case:
        inputs = {spec.name: x for spec, x in zip(signature.inputs, arguments, strict=True)}
        return Case("", [Call(method.name, inputs, [])])

    def call(artifact: Artifact, arguments: _Tensors) -> _Tensors:
        results = artifact.method(method.name).call_flat([x.to(artifact.device) for x in arguments])
        return [each.to("cpu", copy=True) for each in results]

    samples = (each for case in model.request.calibration for each in model.pure_calls(case))
    dims = {x: sizes for x, sizes in model.narrowing[0].items() if x in prefix.signature.dims}
    request = dataclasses.replace(
        model.request,
        graph=prefix.graph,
        signature=narrow(prefix.signature, dims, []),
        model_signature=prefix.signature,
        examples=[as_case(calls[0])],
        calibration=[as_case(arguments) for name, arguments in samples if name == method.name],
    )
    mismatches = []
    for arguments, compiled in zip(calls, model.runner.run(request, calls, call), strict=False):
        if isinstance(compiled, Failure):
            mismatches.append({_ALL: compiled.message})
        else:
            replaced = dict(zip(prefix.results, compiled, strict=True))
            mismatches.append(_run_suffix(model, method, arguments, replaced))
    return mismatches


def _run_suffix(
    model: DebuggedModel, method: PureMethod, inputs: _Tensors, replaced: dict[Node, torch.Tensor]
) -> dict[str, str]:
    """Runs the suffix eagerly on the compiled prefix's outputs, and returns the mismatches."""
    wanted, _ = method.run(model.tensors, inputs)
    try:
        got, _ = method.run(model.tensors, inputs, replaced)
    except (RuntimeError, IndexError) as error:
        return {_ALL: f"the rest of the method rejects its result: {error}"}
    return {
        name: f"'{name}': {problem}"
        for name, actual, want in zip(method.result_names, got, wanted, strict=True)
        if (problem := mismatch(actual, Expected.of(name, want), model.tolerances))
    }
