"""Measures how far outputs are from their references, with py_artifact_test's comparison."""

from collections.abc import Sequence

import torch

from torch_artifacts.artifact import Artifact
from torch_artifacts.signature import MethodSignature, Signature
from torch_artifacts.testing.cases import Case, CaseFile
from torch_artifacts.testing.compare import Tolerances, distance
from torch_artifacts.testing.replay import FlatCaller, flat_caller, replay
from torch_report.results import Accuracy


def on_references(artifact: Artifact, file: CaseFile, tolerances: Tolerances) -> Accuracy:
    """Returns the worst error over the file's cases, each run from the initial state."""
    total = Accuracy()
    for case in file.cases:
        artifact.reset()
        total += on_case(case, artifact.manifest.signature, flat_caller(artifact), tolerances)
    return total


def on_case(case: Case, signature: Signature, call: FlatCaller, tolerances: Tolerances) -> Accuracy:
    expected_calls, parts = iter(case.calls), []

    def measured_call(
        method: MethodSignature, inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        outputs = list(call(method, inputs))
        parts.append(Accuracy(calls=1))
        for actual, expected in zip(outputs, next(expected_calls).outputs, strict=True):
            parts.append(Accuracy(0, *distance(actual, expected) or (None, None)))
        return outputs

    failures = replay(case, signature, measured_call, tolerances, layouts=False)
    return sum(parts, Accuracy(failures=tuple(failures)))
