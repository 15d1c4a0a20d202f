"""A model under investigation, with all that compiling and checking it takes."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from torch_artifacts import Artifact
from torch_artifacts.arguments import in_layout
from torch_artifacts.testing.cases import Case
from torch_artifacts.testing.compare import Tolerances
from torch_artifacts.testing.replay import flat_caller, replay
from torch_exporter import backends
from torch_exporter.capture import graph_json
from torch_exporter.capture.capture import Capture
from torch_exporter.capture.files import Weights, write_weights
from torch_exporter.capture.narrowing import narrow
from torch_exporter.debugging.workshop import Failure, Workshop
from torch_exporter.model.user_model import UserModel
from torch_exporter.references import files, samples
from torch_exporter.validation import cases as validation
from torch_exporter.validation import checking


@dataclasses.dataclass(frozen=True)
class Setup:
    """The artifact rule's attributes, and the tolerances that the user asks for."""

    workshop: Workshop
    request: Callable[..., backends.CompileRequest]  # Lacks what comes from the model.
    tolerances: Mapping[str, float | None]


class Subject:
    def __init__(
        self,
        setup: Setup,
        model: UserModel,
        captured: Capture,
        narrowing: tuple[Mapping[str, Sequence[int]], Sequence[str]] = ({}, ()),
        references: Path | None = None,
    ) -> None:
        self.workshop, self.tensors = setup.workshop, captured.tensors
        whole, narrowed = captured.signature, narrow(captured.signature, *narrowing)
        self.narrowing = narrowing
        weights = Path(tempfile.mkdtemp(dir=setup.workshop.scratch), "weights")
        write_weights(weights, captured.tensors, captured.weights_source)
        request = setup.request(
            graph=graph_json.loads(graph_json.dumps(captured.graph)),
            signature=narrowed,
            model_signature=whole,
            weights=Weights(weights),
            examples=samples.examples(model, whole, narrowed).cases,
            is_for_debugging=True,
        )
        is_quantized = bool(request.settings.get("quantize"))
        calibration = samples.calibration(model, whole).cases if is_quantized else ()
        self.request = dataclasses.replace(request, calibration=calibration)
        self.file = files.to_test(model, whole, narrowed, references)
        # The build validates a quantized artifact on other cases than its tests do.
        more = validation.make(model, whole, narrowed, "int8").cases if is_quantized else []
        self._validation_cases = more
        self.file.cases += [x for x in more if not x.name.endswith(validation.WITH_ROUNDING)]
        given: dict[str, Any] = dict(setup.tolerances)
        self.tolerances = Tolerances(request.precision, **given, is_quantized=is_quantized)

    def failures(self, cases: Sequence[Case]) -> list[tuple[Case, str]]:
        """As the artifact's tests would find them."""

        def check(artifact: Artifact, case: Case) -> list[str]:
            artifact.reset()
            return replay(case, self.request.signature, flat_caller(artifact), self.tolerances)

        results = self.workshop.run(self.request, cases, check)
        return [
            (case, f"case '{case.name}': {each.message}" if isinstance(each, Failure) else each[0])
            for case, each in zip(cases, results, strict=False)
            if each
        ]

    def failure_over_all_calls(self) -> str | None:
        """Returns what validation finds in a quantized artifact whose every call looks right."""

        def check(artifact: Artifact, cases: Sequence[Case]) -> str | None:
            return next(checking.failures(artifact, cases), None)

        if not self._validation_cases:
            return None
        (found,) = self.workshop.run(self.request, [self._validation_cases], check)
        return found.message if isinstance(found, Failure) else found

    def pure_calls(self, case: Case) -> Iterator[tuple[str, list[torch.Tensor]]]:
        """Each call's method, and its inputs after the state that eager has by then."""
        held = dict(self.tensors)
        for call in case.calls:
            assert call.inputs is not None
            method = self.request.model_signature.methods[call.method]
            inputs = [in_layout(spec, call.inputs[spec.name]) for spec in method.inputs]
            yield call.method, [*(held[name] for name in method.state), *inputs]
            with torch.no_grad():
                held |= self.request.graph.methods[call.method](held, inputs)[0]
