"""Bisects a method: how much of it can be compiled before its results go wrong?

Only the method's own results are judged, with the tests' tolerances. Values on the way have none
that would tell a fault from rounding.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence

import torch

from torch_artifacts import Artifact
from torch_artifacts.testing.cases import Call, Case, Expected
from torch_artifacts.testing.compare import mismatch
from torch_exporter.capture.narrowing import narrow
from torch_exporter.debugging.cuts import PureMethod
from torch_exporter.debugging.subject import Subject
from torch_exporter.debugging.workshop import Failure
from torch_exporter.errors import ExportError

_Tensors = Sequence[torch.Tensor]
_ALL = ""  # Stands for every result, when a call gives none.
_MOST_REFUSALS = 8


@dataclasses.dataclass(frozen=True)
class Fault:
    method: PureMethod
    arguments: _Tensors
    call_number: int
    suspects: Sequence[torch.fx.Node]  # One, unless the method cannot be cut between them.
    symptom: str


def find(subject: Subject, case: Case, say: Callable[[str], None]) -> Fault | None:
    """None if each call is right by itself."""
    calls = list(subject.pure_calls(case))
    request, found = subject.request, []
    for name in dict.fromkeys(name for name, _ in calls):
        method = PureMethod(request.graph, request.model_signature, name)
        numbers = [number for number, call in enumerate(calls) if call[0] == name]
        verdicts = _judge(subject, method, len(method.operators), [calls[n][1] for n in numbers])
        found += [(n, method, wrong) for n, wrong in zip(numbers, verdicts, strict=False) if wrong]
    if not found:
        return None
    # A wrong output comes before wrong state, which no test compares.
    number, method, wrong = min(found, key=lambda x: (x[2].keys() <= set(x[1].writes), x[0]))
    judged = wrong.keys() - set(method.writes) or wrong.keys()
    return _bisect(subject, method, calls[number][1], number + 1, judged, wrong[min(judged)], say)


def _bisect(
    subject: Subject,
    method: PureMethod,
    arguments: _Tensors,
    call_number: int,
    judged: Collection[str],
    symptom: str,
    say: Callable[[str], None],
) -> Fault:
    good, bad, refused = 0, len(method.operators), set[int]()
    while (cuts := set(range(good + 1, bad)) - refused) and len(refused) < _MOST_REFUSALS:
        count = min(sorted(cuts), key=lambda each: abs(2 * each - good - bad))
        try:
            (wrong,) = _judge(subject, method, count, [arguments])
        except ExportError:
            refused.add(count)
            verdict = "cannot be compiled alone"
        else:
            problems = [wrong[x] for x in wrong if x in judged or _ALL in (x, *judged)]
            good, bad, symptom = (good, count, problems[0]) if problems else (count, bad, symptom)
            verdict = "wrong" if problems else "right"
        say(f"  the first {count} of {len(method.operators)} operators: {verdict}")
    return Fault(method, arguments, call_number, method.operators[good:bad], symptom)


def _judge(
    subject: Subject, method: PureMethod, count: int, calls: Sequence[_Tensors]
) -> list[dict[str, str]]:
    """For each call, what is wrong with which result when that many operators are compiled."""
    start = method.start(count)
    if not start.results:
        return [{} for _ in calls]
    (signature,) = start.signature.methods.values()

    def as_case(arguments: _Tensors) -> Case:
        inputs = {spec.name: x for spec, x in zip(signature.inputs, arguments, strict=True)}
        return Case("", [Call(method.name, inputs, [])])

    def call(artifact: Artifact, arguments: _Tensors) -> _Tensors:
        results = artifact.method(method.name).call_flat([x.to(artifact.device) for x in arguments])
        return [each.to("cpu", copy=True) for each in results]

    samples = (each for case in subject.request.calibration for each in subject.pure_calls(case))
    dims = {x: sizes for x, sizes in subject.narrowing[0].items() if x in start.signature.dims}
    request = dataclasses.replace(
        subject.request,
        graph=start.graph,
        signature=narrow(start.signature, dims, []),
        model_signature=start.signature,
        examples=[as_case(calls[0])],
        calibration=[as_case(arguments) for name, arguments in samples if name == method.name],
    )
    verdicts = []
    for arguments, compiled in zip(calls, subject.workshop.run(request, calls, call), strict=False):
        if isinstance(compiled, Failure):
            verdicts.append({_ALL: compiled.message})
        else:
            replaced = dict(zip(start.results, compiled, strict=True))
            verdicts.append(_wrong_results(subject, method, arguments, replaced))
    return verdicts


def _wrong_results(
    subject: Subject,
    method: PureMethod,
    arguments: _Tensors,
    replaced: dict[torch.fx.Node, torch.Tensor],
) -> dict[str, str]:
    wanted, _ = method.run(subject.tensors, arguments)
    try:
        got, _ = method.run(subject.tensors, arguments, replaced)
    except (RuntimeError, IndexError) as error:
        return {_ALL: f"the rest of the method refuses its result: {error}"}
    return {
        name: f"'{name}': {problem}"
        for name, actual, want in zip(method.result_names, got, wanted, strict=True)
        if (problem := mismatch(actual, Expected.of(name, want), subject.tolerances))
    }
