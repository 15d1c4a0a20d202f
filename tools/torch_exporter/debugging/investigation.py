"""The steps of `.debug`, and what it says about each."""

import dataclasses
import functools
import itertools
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch_artifacts.testing.cases import Case
from torch_artifacts.testing.compare import Tolerances
from torch_artifacts.testing.replay import replay
from torch_exporter.capture.capture import capture
from torch_exporter.capture.graph import submodule_of
from torch_exporter.debugging import lines, repro, search
from torch_exporter.debugging.subject import Setup, Subject
from torch_exporter.errors import ExportError, explain
from torch_exporter.model.eager import Eager
from torch_exporter.model.spec import ModelSpec
from torch_exporter.model.user_model import UserModel

_CONFIRMED = "fails too"


@dataclasses.dataclass(frozen=True)
class Investigation:
    setup: Setup
    rule: str  # With its attributes, for the repro's BUILD file.
    attributes: Mapping[str, Any]
    output: Path
    say: Callable[[str], None]

    def run(
        self,
        model: UserModel,
        root: Path,
        narrowing: tuple[Mapping[str, Sequence[int]], Sequence[str]],
        references: Path | None,
        only_case: str | None,
    ) -> None:
        self.say("Compiling the model, and replaying its cases.")
        captured, sources = lines.capture_with_lines(model, root)
        subject = Subject(self.setup, model, captured, narrowing, references)
        failures = subject.failures(self._cases_that_eager_passes(subject, model, only_case))
        if not failures and not only_case and (symptom := subject.failure_over_all_calls()):
            self.say(
                f"{symptom}\nNo operator is at fault: int8 is too coarse for the small "
                "differences between this model's results. Build it without `quantize`."
            )
            return
        if not failures:
            self.say(
                "The artifact agrees with eager PyTorch. For a test with its own tolerances, "
                "give them after `--`: --rtol, --atol or --min-cosine."
            )
            return
        case, symptom = failures[0]
        self.say(f"{symptom}\nCompiling less and less of it, with eager PyTorch doing the rest:")
        fault = search.find(subject, case, self.say)
        if not fault or not fault.suspects:
            self.say(
                "No operator is at fault: by itself, each call is right. Look at what passes "
                "between calls, such as state, or at errors that add up over them."
            )
            return
        self.say(
            f"\nIn call {fault.call_number} ({fault.method.name}) of case '{case.name}', the "
            f"artifact parts from eager PyTorch at{' one of' * (len(fault.suspects) > 1)}:"
        )
        for node in fault.suspects:
            place = f", in submodule '{submodule_of(node)}'" if submodule_of(node) else ""
            self.say(f"{node.target}{place}\n{sources.get((fault.method.name, node.name), '')}")
        self.say(f"Compiled up to there, {fault.symptom}\n")
        self._write_repro(subject, fault)

    def _cases_that_eager_passes(
        self, subject: Subject, model: UserModel, only_case: str | None
    ) -> list[Case]:
        cases = [case for case in subject.file.cases if only_case in (None, case.name)]
        if not cases:
            names = ", ".join(case.name for case in subject.file.cases)
            raise ExportError(f"there is no case '{only_case}'. The cases are {names}.")
        signature, passed = subject.request.model_signature, []
        eager, problems = Eager(model, signature), list(subject.file.problems)
        tolerances = Tolerances(subject.request.graph.precision)
        for case in cases:
            wrong = case.stored and replay(case, signature, eager, tolerances, layouts=False)
            eager.reset()
            problems += wrong or []
            passed += [] if wrong else [case]
        if problems:
            self.say(
                f"The references do not fit even eager PyTorch: {problems[0]}\n"
                "No compiler is at fault for that. If the model or its weights changed on purpose, "
                "run the model's `.update` target."
            )
        return passed

    def _write_repro(self, subject: Subject, fault: search.Fault) -> None:
        for part in repro.parts(fault):
            folder = Path(tempfile.mkdtemp(dir=self.setup.workshop.scratch))
            dims = subject.request.signature.dims
            spec = repro.write_model(folder, fault, part, subject.tensors, dims)
            if (verdict := self._verdict(spec, folder)) == _CONFIRMED:
                break
        repro.write_build_file(folder, spec, self.rule, self.attributes, self.setup.tolerances)
        names = itertools.chain(
            [str(self.output)], (f"{self.output}_{n}" for n in itertools.count(2))
        )
        output = next(name for name in names if not Path(name).exists())
        shutil.copytree(folder, output, ignore=shutil.ignore_patterns("__pycache__"))
        self.say(
            f"Wrote {part.description} to {output}, with real weights and inputs. "
            f"Its `:test` {verdict}."
        )

    def _verdict(self, spec: ModelSpec, folder: Path) -> str:
        """On the repro, as its BUILD file builds it."""
        request = functools.partial(self.setup.request, extra_inputs={})
        try:
            model = UserModel(spec, folder)
            part = Subject(dataclasses.replace(self.setup, request=request), model, capture(model))
            if part.failures([case for case in part.file.cases if case.name.endswith("/fault")]):
                return _CONFIRMED
        except ExportError as error:
            return f"does not build: {explain(error, folder)}"
        return "passes: the fault needs what it lacks, such as state, tuning or calibration"
