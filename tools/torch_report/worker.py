"""The code that runs in a candidate's own process. Each public method answers one request."""

import gc
import pkgutil
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torch_artifacts.testing.cases import Call, Case, CaseFile, Expected
from torch_exporter.model.metric import Metric
from torch_report import accuracy, noise
from torch_report.results import Accuracy, Description
from torch_report.runners import ArtifactRunner, EagerRunner, Job, Runner, load_model
from torch_report.spans import Span

_MIN_CALLS_PER_TURN = 3
_WARM_UP_FRACTION = 0.15  # The warm-up before each turn, as a fraction of the turn.


class Worker:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._case_path = job.scratch / "case.safetensors"
        # A file of their own keeps the expected outputs out of a candidate's peak memory.
        self._inputs_path = job.scratch / "inputs.pt"
        torch.set_num_threads(job.threads)
        torch.set_grad_enabled(False)
        # The tests do this too. Otherwise float32 convolutions on a GPU run in TF32.
        torch.backends.cudnn.allow_tf32 = False

    def load(self) -> tuple[Description, float]:
        """Loads the candidate, and returns its description and the load time in seconds."""
        make_runner = pkgutil.resolve_name(self._job.candidate.runner)
        self._memory_before, start = _memory_bytes("VmRSS"), time.perf_counter()
        self._runner: Runner = make_runner(self._job)
        seconds = time.perf_counter() - start
        return self._runner.description(), seconds

    def write_case(self) -> None:
        """Writes the inputs that every candidate is timed on, and eager PyTorch's outputs."""
        runner = EagerRunner(self._job, as_captured=True)
        inputs, method = runner.make_inputs(), runner.method
        torch.save(inputs, self._inputs_path)
        outputs = runner.outputs(inputs)
        pairs = zip(method.outputs, outputs, strict=True)
        call = Call(
            method.name,
            {spec.name: each for spec, each in zip(method.inputs, inputs, strict=True)},
            [Expected.of(spec.name, each) for spec, each in pairs],
        )
        CaseFile([Case(str(self._job.workload), [call])]).write(self._case_path)

    def prepare_call(self) -> None:
        self._call = self._synchronized(self._runner.bind(torch.load(self._inputs_path)))
        # Otherwise the garbage collector could scan all of torch's objects during a timed call.
        gc.collect()
        gc.freeze()

    def take_turn(self, seconds: float) -> noise.Turn:
        """Warms up the CPU's caches, and calls for `seconds`."""
        self._time(seconds * _WARM_UP_FRACTION, 1)
        waited, start = noise.seconds_waited(), time.perf_counter()
        latencies = self._time(seconds, _MIN_CALLS_PER_TURN)
        # One thread that waits holds up all the others.
        waits = [total - waited.get(name, 0) for name, total in noise.seconds_waited().items()]
        return noise.Turn(latencies, max(waits, default=0) / (time.perf_counter() - start))

    def peak_memory(self) -> tuple[int, int | None]:
        """Returns the peak bytes in use since loading began, on the host and on the GPU."""
        device = self._runner.device
        on_gpu = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
        return max(_memory_bytes("VmHWM") - self._memory_before, 0), on_gpu

    def check_timed_call(self) -> Accuracy:
        runner = self._runner
        runner.reset()
        return accuracy.on_case(
            CaseFile.read(self._case_path).cases[0],
            self._job.settings.signature,
            lambda _, inputs: runner.outputs(inputs),
            runner.tolerances(),
        )

    def check_references(self) -> Accuracy:
        runner, path = self._runner, self._job.candidate.cases
        assert isinstance(runner, ArtifactRunner) and path
        return accuracy.on_references(runner.artifact, CaseFile.read(path), runner.tolerances())

    def score(self) -> tuple[float | None, list[str]]:
        """Returns the candidate's score by the model's `metric`, and a failure if it is too low."""
        settings, runner = self._job.settings, self._runner
        metric = Metric(load_model(settings), has_state=bool(settings.signature.state))
        if not isinstance(runner, ArtifactRunner):
            return metric.baseline, []
        score = metric.of_artifact(runner.artifact)
        return score, [metric.describe(score)] if score is not None and metric.is_too_low(
            score
        ) else []

    def profile(self, calls: int) -> list[Span]:
        return self._runner.profile(torch.load(self._inputs_path), calls)

    def _time(self, seconds: float, min_calls: int) -> list[float]:
        call, clock = self._call, time.perf_counter
        reset = self._runner.method.state and self._synchronized(self._runner.reset)
        times: list[float] = []
        end = clock() + seconds
        while len(times) < min_calls or clock() < end:
            if reset:
                reset()
            start = clock()
            call()
            times.append(clock() - start)
        return times

    def _synchronized(self, call: Callable[[], Any]) -> Callable[[], Any]:
        if self._runner.device.type != "cuda":
            return call
        return lambda: (call(), torch.cuda.synchronize())  # type: ignore[func-returns-value]


def _memory_bytes(field: str) -> int:
    """Returns a field of /proc/self/status in bytes. getrusage would include the parent's peak."""
    (kilobytes,) = re.findall(rf"(?m)^{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024
