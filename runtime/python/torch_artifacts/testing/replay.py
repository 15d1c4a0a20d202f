"""Makes a case's calls on an artifact, or on anything else that has its signature."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy

from torch_artifacts import arrays, preflight
from torch_artifacts.arguments import check_inputs
from torch_artifacts.artifact import Artifact
from torch_artifacts.errors import InputError
from torch_artifacts.optional_torch import HAS_TORCH
from torch_artifacts.signature import MethodSignature, Signature, TensorSpec
from torch_artifacts.testing.cases import Case
from torch_artifacts.testing.compare import Tolerances, mismatch

if TYPE_CHECKING or HAS_TORCH:
    from torch_artifacts.tensors import checked, flatten_result, in_layout
else:
    from torch_artifacts.arrays import checked

# Calls a method on flat inputs, and returns flat outputs: torch tensors, or arrays without torch.
FlatCaller = Callable[[MethodSignature, Sequence[Any]], Sequence[Any]]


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
            if not problem and layouts and not _has_layout(spec, actual):
                problem = f"layout is not {spec.layout}"
            if problem:
                failures.append(
                    f"case '{case.name}', call {number} ({step.method}), "
                    f"output '{expected.name}': {problem}"
                )
    return failures


def _has_layout(spec: TensorSpec, output: Any) -> bool:
    if isinstance(output, numpy.ndarray):
        return bool(arrays.in_memory_order(spec, output).flags.c_contiguous)
    return bool(in_layout(spec, output).data_ptr() == output.data_ptr())


def why_unsupported(case: Case, signature: Signature) -> str | None:
    """Returns why the signature does not accept the case, or None if it does."""
    for call in case.calls:
        if call.method not in signature.methods:
            return f"it has no method '{call.method}'"
        if call.inputs is None:
            return "the inputs are too large to be stored, and only the model's code makes them"
        method, inputs = signature.methods[call.method], [*call.inputs.values()]
        try:
            check_inputs(method, signature.dims, inputs, checked)
        except InputError as error:
            return str(error)
    return None


def replay_on(case: Case, tolerances: Tolerances, artifact: Artifact) -> list[str]:
    return replay(case, artifact.manifest.signature, flat_caller(artifact), tolerances)


def load_every_level(path: Path, **options: Any) -> list[Artifact]:
    """Loads the artifact once for each of its CPU levels that this machine can run, best first."""
    best = Artifact.load(path, **options)
    others = preflight.runnable_cpus(best.manifest.target)[1:]
    # The others map the weights, so that they do not each hold a copy.
    return [best, *(Artifact.load(path, cpu=each, mmap=True, **options) for each in others)]


def on_every_level(
    levels: Sequence[Artifact], check: Callable[[Artifact], Iterable[str]]
) -> list[str]:
    """Returns what `check` finds wrong with each, from its initial state."""
    failures = []
    for artifact in levels:
        artifact.reset()
        prefix = f"with the code for {artifact.cpu_level}, " if len(levels) > 1 else ""
        failures += [prefix + line for line in check(artifact)]
    return failures


def flat_caller(artifact: Artifact) -> FlatCaller:
    """Returns a caller that uses the artifact's public interface, so pytrees are tested too."""

    def call(method: MethodSignature, inputs: Sequence[Any]) -> list[Any]:
        if not HAS_TORCH:
            return artifact.method(method.name).call_flat(inputs)
        inputs = [each.to(artifact.device, copy=bool(method.updates)) for each in inputs]
        next_input = iter(inputs).__next__
        kwargs = {each.name: each.tree.build(next_input) for each in method.parameters}
        result = artifact.method(method.name)(**kwargs)
        return [each.cpu() for each in flatten_result(method, result, inputs)]

    return call
