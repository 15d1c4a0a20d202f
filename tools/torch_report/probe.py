"""What happens within a candidate's own process. Each method is a request from the report."""

import gc
import pkgutil
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torch_artifacts.testing.cases import Call, Case, CaseFile, Expected
from torch_report import accuracy
from torch_report.results import Accuracy, Description
from torch_report.runners import Job, OfArtifact, OfEager, Runner
from torch_report.spans import Span

_FEWEST_CALLS = 3  # In a turn.
_WARMING_SHARE = 0.15  # Of a turn, on top of it.


class Probe:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._case_path = job.scratch / "case.safetensors"
        # Apart, so that the expected outputs do not count as a candidate's memory.
        self._inputs_path = job.scratch / "inputs.pt"
        torch.set_num_threads(job.threads)
        torch.set_grad_enabled(False)
        # As the tests do. Otherwise torch's float32 convolutions keep 10 bits on a GPU.
        torch.backends.cudnn.allow_tf32 = False

    def load(self) -> tuple[Description, float]:
        make_runner = pkgutil.resolve_name(self._job.candidate.runner)
        self._memory_before, start = _memory("VmRSS"), time.perf_counter()
        self._runner: Runner = make_runner(self._job)
        seconds = time.perf_counter() - start
        return self._runner.description(), seconds

    def write_case(self) -> None:
        """Eager PyTorch makes the inputs that all are timed on, and says what they should give."""
        runner = OfEager(self._job, as_captured=True)
        inputs, method = runner.make_inputs(), runner.method
        torch.save(inputs, self._inputs_path)
        outputs = runner.outputs(runner.bind(inputs)())
        pairs = zip(method.outputs, outputs, strict=True)
        call = Call(
            method.name,
            {spec.name: each for spec, each in zip(method.inputs, inputs, strict=True)},
            [Expected.of(spec.name, each) for spec, each in pairs],
        )
        CaseFile([Case(str(self._job.workload), [call])]).write(self._case_path)

    def start(self) -> None:
        self._call = self._waiting_for_gpu(self._runner.bind(torch.load(self._inputs_path)))
        # Or a collection would look through all of torch, within some timed call.
        gc.collect()
        gc.freeze()

    def take_turn(self, seconds: float) -> list[float]:
        self._time(seconds * _WARMING_SHARE, 1)  # The caches hold another candidate's data.
        return self._time(seconds, _FEWEST_CALLS)

    def peak_memory(self) -> tuple[int, int | None]:
        device = self._runner.device
        on_gpu = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
        return max(_memory("VmHWM") - self._memory_before, 0), on_gpu

    def check_timed_call(self) -> Accuracy:
        runner = self._runner
        runner.reset()
        return accuracy.on_case(
            CaseFile.read(self._case_path).cases[0],
            self._job.settings.signature,
            lambda _, inputs: runner.outputs(runner.bind(inputs)()),
            runner.tolerances(),
        )

    def check_references(self) -> Accuracy:
        runner, path = self._runner, self._job.candidate.cases
        assert isinstance(runner, OfArtifact) and path
        return accuracy.on_references(runner.artifact, CaseFile.read(path), runner.tolerances())

    def profile(self, calls: int) -> list[Span]:
        return self._runner.profile(torch.load(self._inputs_path), calls)

    def _time(self, seconds: float, fewest: int) -> list[float]:
        call, clock = self._call, time.perf_counter
        reset = self._runner.method.state and self._waiting_for_gpu(self._runner.reset)
        times: list[float] = []
        end = clock() + seconds
        while len(times) < fewest or clock() < end:
            if reset:
                reset()
            start = clock()
            call()
            times.append(clock() - start)
        return times

    def _waiting_for_gpu(self, call: Callable[[], Any]) -> Callable[[], Any]:
        if self._runner.device.type != "cuda":
            return call
        return lambda: (call(), torch.cuda.synchronize())  # type: ignore[func-returns-value]


def _memory(field: str) -> int:
    """getrusage would count the parent's peak too."""
    found = re.search(rf"^{field}:\s*(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)
    assert found
    return int(found[1]) * 1024
