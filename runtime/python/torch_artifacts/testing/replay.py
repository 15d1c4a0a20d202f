"""Makes a case's calls on an artifact, or on anything else that has its signature."""

from collections.abc import Callable, Sequence

import torch

from torch_artifacts.arguments import check_tensors, flatten_result, in_layout
from torch_artifacts.artifact import Artifact
from torch_artifacts.errors import InputError
from torch_artifacts.signature import MethodSignature, Signature
from torch_artifacts.testing.cases import Case
from torch_artifacts.testing.compare import Tolerances, mismatch

# Calls a method on flat inputs, and returns flat outputs.
FlatCaller = Callable[[MethodSignature, Sequence[torch.Tensor]], Sequence[torch.Tensor]]


def replay(
    case: Case,
    signature: Signature,
    call: FlatCaller,
    tolerances: Tolerances,
    *,
    layouts: bool = True,
) -> list[str]:
    """Runs the case, and returns a line for each wrong output. The state must be freshly reset."""
    failures: list[str] = []
    for number, step in enumerate(case.calls, 1):
        assert step.inputs is not None, "inputs that were not stored must be made again first"
        method = signature.methods[step.method]
        stored, built = ([each.name for each in x] for x in (step.outputs, method.outputs))
        if stored != built:
            outputs_text = f"outputs ({', '.join(stored)}), but the artifact ({', '.join(built)})"
            return [*failures, f"case '{case.name}': it has the {outputs_text}"]
        outputs = call(method, [step.inputs[spec.name] for spec in method.inputs])
        for spec, actual, expected in zip(method.outputs, outputs, step.outputs, strict=True):
            problem = mismatch(actual, expected, tolerances)
            if not problem and layouts and in_layout(spec, actual).data_ptr() != actual.data_ptr():
                problem = f"layout is not {spec.layout}"
            if problem:
                failures.append(
                    f"case '{case.name}', call {number} ({step.method}), "
                    f"output '{expected.name}': {problem}"
                )
    return failures


def why_unsupported(case: Case, signature: Signature) -> str | None:
    """Returns why the signature does not accept the case, or None if it does."""
    for call in case.calls:
        if call.method not in signature.methods:
            return f"it has no method '{call.method}'"
        if call.inputs is None:
            return "the inputs are too large to be stored, and only the model's code makes them"
        try:
            check_tensors(signature.methods[call.method], signature.dims, [*call.inputs.values()])
        except InputError as error:
            return str(error)
    return None


def flat_caller(artifact: Artifact) -> FlatCaller:
    """Returns a caller that uses the artifact's public interface, so pytrees are tested too."""

    def call(method: MethodSignature, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        next_input = (each.to(artifact.device) for each in inputs).__next__
        kwargs = {each.name: each.tree.build(next_input) for each in method.parameters}
        return [x.cpu() for x in flatten_result(method, artifact.method(method.name)(**kwargs))]

    return call
