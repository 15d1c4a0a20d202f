"""Runs the steps of `.debug`, and reports on each to the user."""

import dataclasses
import functools
import itertools
import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch_artifacts.testing.cases import Case
from torch_artifacts.testing.compare import Tolerances
from torch_artifacts.testing.replay import replay
from torch_exporter.capture import source_lines
from torch_exporter.capture.capture import capture
from torch_exporter.capture.graph import submodule_of
from torch_exporter.debugging import bisection, layer_errors, repro
from torch_exporter.debugging.debugged_model import DebuggedModel, Narrowing
from torch_exporter.debugging.runner import Runner
from torch_exporter.errors import ExportError, explain
from torch_exporter.model.eager import Eager
from torch_exporter.model.spec import ModelSpec
from torch_exporter.model.user_model import UserModel

_CONFIRMED = "fails too"
_MOST_RANKED = 20
_ROUNDING = 1e-5  # A layer that adds no more error than this has stayed in float.


@dataclasses.dataclass(frozen=True)
class Debugger:
    runner: Runner
    tolerances: Mapping[str, float | None]
    rule: str  # The rule and its attributes go into the repro's BUILD file.
    attributes: Mapping[str, Any]
    output: Path
    say: Callable[[str], None]

    def run(
        self,
        model: UserModel,
        root: Path,
        narrowing: Narrowing,
        stored: Path | None,
        only_case: str | None,
    ) -> bool:
        """Returns whether the artifact agrees with eager PyTorch."""
        self.say("Compiling the model, and replaying its cases.")
        captured, texts = source_lines.capture_with_lines(model, root)
        graphs = captured.graph.methods.items()
        sources = {
            (name, x.name): texts[x] for name, each in graphs for x in each.program.graph.nodes
        }
        debugged = DebuggedModel(self.runner, self.tolerances, model, captured, narrowing, stored)
        if debugged.request.settings.get("quantize"):
            self._rank_layers(debugged)
        failures = debugged.failures(self._cases_that_eager_passes(debugged, model, only_case))
        if not failures and not only_case and (symptom := debugged.failure_over_all_calls()):
            self.say(
                f"{symptom}\nNo operator is at fault: quantization is too coarse for the small "
                "differences between this model's results. Try `keep_float`, or no `quantize`."
            )
            return False
        if not failures:
            self.say(
                "The artifact agrees with eager PyTorch. For a test with its own tolerances, "
                "give them after `--`: --rtol, --atol or --min-cosine."
            )
            return True
        case, symptom = failures[0]
        self.say(f"{symptom}\nBisecting: a prefix is compiled, and eager PyTorch runs the rest.")
        fault = bisection.find(debugged, case, self.say)
        if not fault or not fault.suspects:
            self.say(
                "No operator is at fault: by itself, each call is right. Look at what passes "
                "between calls, such as state, or at errors that add up over them."
            )
            return False
        self.say(
            f"\nIn call {fault.call_number} ({fault.method.name}) of case '{case.name}', the "
            f"artifact diverges from eager PyTorch at{' one of' * (len(fault.suspects) > 1)}:"
        )
        for node in fault.suspects:
            place = f", in submodule '{submodule_of(node)}'" if submodule_of(node) else ""
            self.say(f"{node.target}{place}\n{sources.get((fault.method.name, node.name), '')}")
        self.say(f"Compiled up to there, {fault.symptom}\n")
        self._write_repro(debugged, fault)
        return False

    def _rank_layers(self, debugged: DebuggedModel) -> None:
        try:
            ranked = [pair for pair in layer_errors.ranking(debugged) if pair[1] > _ROUNDING]
        except ExportError as error:
            self.say(
                f"The layers cannot be ranked by their quantization error: {explain(error, None)}"
            )
            return
        if ranked:
            self.say("The relative error of the results if only one submodule is quantized:")
        for submodule, relative in ranked[:_MOST_RANKED]:
            self.say(f"  {relative:9.3%}  {submodule or '(the model itself)'}")
        if worst := next((submodule for submodule, _ in ranked if submodule), None):
            kept = [*debugged.request.settings.get("keep_float", ()), worst]
            self.say(
                f"To leave out the worst: keep_float = {json.dumps(kept, ensure_ascii=False)}\n"
            )

    def _cases_that_eager_passes(
        self, debugged: DebuggedModel, model: UserModel, only_case: str | None
    ) -> list[Case]:
        """Returns the cases to replay, without stale references, which it reports."""
        cases = [case for case in debugged.case_file.cases if only_case in (None, case.name)]
        if not cases:
            names = ", ".join(case.name for case in debugged.case_file.cases)
            raise ExportError(f"there is no case '{only_case}'. The cases are {names}.")
        signature, passed = debugged.request.model_signature, []
        eager, problems = Eager(model, signature), list(debugged.case_file.problems)
        tolerances = Tolerances(debugged.request.graph.precision)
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

    def _write_repro(self, debugged: DebuggedModel, fault: bisection.Fault) -> None:
        """Writes the smallest subgraph that still fails to a folder that does not exist yet."""
        for subgraph in repro.subgraphs(fault):
            folder = Path(tempfile.mkdtemp(dir=self.runner.scratch))
            spec = repro.write_model(folder, fault, subgraph, debugged)
            if (verdict := self._test_repro(spec, folder)) == _CONFIRMED:
                break
        attributes = {**self.attributes, "keep_float": None}  # The repro has no submodules.
        repro.write_build_file(folder, spec, self.rule, attributes, self.tolerances)
        names = (f"{self.output}_{n}" if n > 1 else str(self.output) for n in itertools.count(1))
        output = next(name for name in names if not Path(name).exists())
        shutil.copytree(folder, output, ignore=shutil.ignore_patterns("__pycache__"))
        self.say(
            f"Wrote {subgraph.description} to {output}, with real weights and inputs. "
            f"Its `:test` {verdict}."
        )

    def _test_repro(self, spec: ModelSpec, folder: Path) -> str:
        """Builds the repro as its BUILD file would, and returns words for how its test ends."""
        make_request = functools.partial(self.runner.make_request, extra_inputs={})
        runner = dataclasses.replace(self.runner, make_request=make_request)
        try:
            model = UserModel(spec, folder)
            small = DebuggedModel(runner, self.tolerances, model, capture(model))
            if small.failures([x for x in small.case_file.cases if x.name.endswith("/fault")]):
                return _CONFIRMED
        except ExportError as error:
            return f"does not build: {explain(error, folder)}"
        return "passes: the fault needs what the repro lacks, such as state, tuning or calibration"
