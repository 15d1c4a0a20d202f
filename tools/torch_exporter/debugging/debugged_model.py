"""Holds the model that is being debugged, with its compile request, cases and tolerances."""

import dataclasses
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from torch_artifacts import Artifact
from torch_artifacts.tensors import in_layout
from torch_artifacts.testing.cases import Case
from torch_artifacts.testing.compare import Tolerances
from torch_artifacts.testing.replay import flat_caller, replay
from torch_exporter.capture import graph_json
from torch_exporter.capture.capture import Capture
from torch_exporter.capture.files import Weights, write_weights
from torch_exporter.capture.narrowing import narrow
from torch_exporter.debugging.runner import Failure, Runner
from torch_exporter.model.user_model import UserModel
from torch_exporter.references import files, samples
from torch_exporter.validation import cases as validation
from torch_exporter.validation import checking

Narrowing = tuple[Mapping[str, Sequence[int]], Sequence[str]]  # An artifact's `dims` and `methods`.


class DebuggedModel:
    """A captured model with the request that compiles it, as its artifact rule would."""

    def __init__(
        self,
        runner: Runner,
        tolerances: Mapping[str, Any],  # Those that the user asks for.
        model: UserModel,
        captured: Capture,
        narrowing: Narrowing = ({}, ()),
        references: Path | None = None,
    ) -> None:
        self.runner, self.tensors = runner, captured.tensors
        whole, narrowed = captured.signature, narrow(captured.signature, *narrowing)
        self.narrowing = narrowing
        weights = Path(tempfile.mkdtemp(dir=runner.scratch), "weights")
        write_weights(weights, captured.tensors, captured.weights_source)
        request = runner.make_request(
            graph=graph_json.loads(graph_json.dumps(captured.graph)),
            signature=narrowed,
            model_signature=whole,
            weights=Weights(weights),
            examples=samples.examples(model, whole, narrowed).cases,
            is_for_debugging=True,
        )
        quantize = request.settings.get("quantize")
        calibration = samples.calibration(model, whole).cases if quantize else ()
        self.request = dataclasses.replace(request, calibration=calibration)
        self.case_file = files.cases_for_tests(model, whole, narrowed, references)
        # The build validates a quantized artifact on other cases than its tests do.
        extra = validation.make(model, whole, narrowed, quantize).cases if quantize else []
        self._validation_cases = extra
        self.case_file.cases += [x for x in extra if not x.name.endswith(validation.WITH_ROUNDING)]
        self.tolerances = Tolerances(request.precision, **tolerances, quantize=quantize)

    def failures(self, cases: Sequence[Case]) -> list[tuple[Case, str]]:
        """Returns each case that the artifact's tests would fail, with the first mismatch."""

        def check(artifact: Artifact, case: Case) -> list[str]:
            artifact.reset()
            return replay(case, self.request.signature, flat_caller(artifact), self.tolerances)

        results = self.runner.run(self.request, cases, check)
        return [
            (case, f"case '{case.name}': {each.message}" if isinstance(each, Failure) else each[0])
            for case, each in zip(cases, results, strict=False)
            if each
        ]

    def failure_over_all_calls(self) -> str | None:
        """Returns a mismatch that validation finds only by pooling a quantized model's calls."""
        if not self._validation_cases:
            return None
        (found,) = self.runner.run(
            self.request,
            [self._validation_cases],
            lambda artifact, cases: next(checking.failures(artifact, cases), None),
        )
        return found.message if isinstance(found, Failure) else found

    def pure_calls(self, case: Case) -> Iterator[tuple[str, list[torch.Tensor]]]:
        """Yields each call's graph and arguments: eager's state by then, and the inputs."""
        tensors = dict(self.tensors)
        for call in case.calls:
            assert call.inputs is not None
            method = self.request.model_signature.methods[call.method]
            inputs = [in_layout(spec, call.inputs[spec.name]) for spec in method.inputs]
            name = method.code_for([each.shape for each in inputs])
            yield name, [*(tensors[name] for name in method.state), *inputs]
            with torch.no_grad():
                tensors |= self.request.graph.methods[name](tensors, inputs)[0]
