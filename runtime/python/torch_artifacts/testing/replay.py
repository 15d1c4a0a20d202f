"""Makes a case's calls on an artifact, or on anything else that has its signature."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_artifacts.artifact import Artifact
from torch_artifacts.signature import MethodSignature, Signature
from torch_artifacts.testing.cases import Case
from torch_artifacts.testing.compare import Tolerances, mismatch

# Calls a method on flat inputs, and returns flat outputs.
FlatCaller = Callable[[MethodSignature, Sequence[torch.Tensor]], Sequence[torch.Tensor]]


def replay(case: Case, signature: Signature, call: FlatCaller, tolerances: Tolerances) -> list[str]:
    """A line for each wrong output. The callee must be in its initial state."""
    failures = []
    for number, step in enumerate(case.calls, 1):
        assert step.inputs is not None, "inputs that were not stored must be made again first"
        method = signature.methods[step.method]
        outputs = call(method, [step.inputs[spec.name] for spec in method.inputs])
        for actual, expected in zip(outputs, step.outputs, strict=True):
            if problem := mismatch(actual, expected, tolerances):
                failures.append(
                    f"case '{case.name}', call {number} ({step.method}), "
                    f"output '{expected.name}': {problem}"
                )
    return failures


def flat_caller(artifact: Artifact) -> FlatCaller:
    """Goes through the artifact's public interface, so that nesting is tested too."""

    def call(method: MethodSignature, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        next_input = iter(inputs).__next__
        kwargs = {each.name: each.nest.build(next_input) for each in method.parameters}
        return flatten_result(method, artifact.method(method.name)(**kwargs))

    return call


def flatten_result(method: MethodSignature, result: Any) -> list[torch.Tensor]:
    leaves: list[Any] = []
    method.result.flatten(result, "output", leaves)
    return list(map(as_tensor, leaves))


def as_tensor(leaf: Any) -> torch.Tensor:
    """A number that depends on the inputs travels as a tensor of its full precision."""
    if isinstance(leaf, torch.Tensor):
        return leaf
    return torch.tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None)
