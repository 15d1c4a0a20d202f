"""Takes an operator's samples through capture, compile, link and the runtime, and judges each."""

import dataclasses
import functools
import json
import os
import re
import signal
import tempfile
import textwrap
from pathlib import Path

import backend
import operator_samples
from expectations import problem_with

from torch_exporter import errors
from torch_exporter.worker import isolation

RIGHT, REFUSED = "right", "refused"
_SECONDS_FOR_A_BUILD = 300
_SOURCE = "\nfrom operator_model import Model"


@dataclasses.dataclass(frozen=True)
class Verdict:
    sample: str
    dtype: str
    outcome: str  # RIGHT, REFUSED, or a fault: "wrong", "crash" or "internal error".
    detail: str = ""

    @property
    def is_fault(self):
        return self.outcome not in (RIGHT, REFUSED)

    def __str__(self):
        return f"{self.outcome} for {self.sample}:\n{textwrap.indent(self.detail.strip(), '    ')}"


def warm_up():
    """Does once what each forked child would otherwise repeat. It runs no artifact."""
    with tempfile.TemporaryDirectory() as folder:
        _build(folder, operator_samples.choose("softmax", 0)[:2])


def of(operator, seed):
    """Builds the samples as one model. If that fails as a whole, it builds each alone."""
    samples = operator_samples.choose(operator, seed)
    together = _judge(samples) if samples else []
    if len(together) == len(samples):
        return together
    verdicts = []
    for sample in samples:
        verdicts += _judge([sample])
        # Most refusals are of the whole operator, and asking again would take half of a sweep.
        if [each.detail for each in verdicts] == [together[0].detail] * 2:
            break
    return verdicts


def _judge(samples):
    """Returns a verdict for each sample, or just one if the model fails as a whole."""
    with tempfile.NamedTemporaryFile("r") as file:
        status, log = isolation.run(functools.partial(_in_child, samples, file.name))
        outcomes = [("crash", f"status {status}: {log[-500:]}")] if status else json.load(file)
    return [
        Verdict(str(each), each.dtype, *outcome)
        for each, outcome in zip(samples, outcomes, strict=False)
    ]


def _in_child(samples, path):
    signal.alarm(_SECONDS_FOR_A_BUILD)
    folder = tempfile.mkdtemp()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/inductor"
    try:
        built = _build(folder, samples)
    except Exception as error:
        outcomes = [_failure_to_build(error)]
    else:
        outcomes = _run(built.artifact, samples)
    Path(path).write_text(json.dumps(outcomes))
    return 0


def _build(folder, samples):
    dims = {f"n{i}": (*x.sizes, x.sizes[1]) for i, x in enumerate(samples) if x.sizes}
    return backend.build(folder, _SOURCE, dims=dims, factory_args={"samples": samples})


def _failure_to_build(error):
    """A refusal says what to change, or which operator is the cause, and shows no stack."""
    message = errors.explain(error, None)
    if " is wrong: " in message:
        return "wrong", message  # The build noticed, but on other inputs it might not have.
    has_advice = isinstance(error, errors.ExportError) and (
        not error.__cause__ or errors.advice_on(error.__cause__)
    )
    is_bug = isinstance(error.__cause__, AttributeError | KeyError | NameError | TypeError)
    has_stack = re.search(rf"Traceback|frame #|call_function\[|status -{signal.SIGSEGV}", message)
    is_refusal = has_advice and not is_bug and not has_stack
    return REFUSED if is_refusal else "internal error", message


def _calls(samples):
    """Yields the name of each call, and the tensors for each sample."""
    yield "the sample", [each.tensors() for each in samples]
    if any(each.sizes for each in samples):
        yield "the smallest size", [x.tensors(x.sizes and x.sizes[0]) for x in samples]
        yield "a middle size", [x.tensors(sum(x.sizes) // 2) for x in samples]
    for variation in operator_samples.VARIATIONS:
        yield variation, [operator_samples.varied(each, variation) for each in samples]


def _run(artifact, samples):
    outcomes = [(RIGHT, "")] * len(samples)
    for name, inputs in _calls(samples):
        # Where eager PyTorch refuses the values, there is nothing to agree with.
        inputs = [
            tensors if sample.eager(tensors) else sample.tensors()
            for sample, tensors in zip(samples, inputs, strict=True)
        ]
        try:
            results = artifact(inputs)
        except Exception as error:
            if name in ("NaN", "infinities") and "a matrix cannot be factorized" in str(error):
                continue  # Some of LAPACK's routines refuse such a matrix, and others give NaN.
            return [("wrong", f"on {name}, it raises {type(error).__name__}: {error}"[:1000])]
        for index, arguments in enumerate(zip(samples, inputs, results, strict=True)):
            if problem := problem_with(*arguments, has_ties=name == "ties"):
                outcomes[index] = "wrong", f"{outcomes[index][1]}on {name}, {problem}\n"
    return outcomes
