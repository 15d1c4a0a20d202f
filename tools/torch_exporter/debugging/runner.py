"""Compiles a graph as the artifact was compiled, and runs it in a child process that may crash."""

import dataclasses
import importlib
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

import torch_artifacts
from torch_artifacts.manifest import SUFFIX
from torch_exporter import backends, errors

_Result = TypeVar("_Result")
_Job = TypeVar("_Job")
_Action = Callable[[torch_artifacts.Artifact, _Job], _Result]


@dataclasses.dataclass(frozen=True)
class Failure:
    """A call that raised or crashed."""

    message: str


@dataclasses.dataclass(frozen=True)
class Runner:
    backend: str
    suffixes: Sequence[str]  # Of the artifact's files.
    scratch: Path
    make_request: Callable[..., backends.CompileRequest]  # It has the rule's attributes filled in.

    def run(
        self, request: backends.CompileRequest, jobs: Sequence[_Job], action: _Action[_Job, _Result]
    ) -> list[_Result | Failure]:
        """Returns `action`'s result for each job, up to a crash. Raises if the build fails."""
        if not request.is_for_gpu:  # CUDA does not survive a fork.
            importlib.import_module(f"{self.backend}.compiling")
        with tempfile.TemporaryDirectory(dir=self.scratch) as name:
            folder = Path(name)
            results: list[Any] = []
            child = multiprocessing.get_context("fork").Process(
                target=self._run_in_child, args=(folder, request, jobs, action)
            )
            child.start()
            child.join()
            if not (folder / "built").exists():
                raise errors.ExportError(f"the compiler ended with {_status(child.exitcode)}")
            if problem := (folder / "built").read_text():
                raise errors.ExportError(problem)
            while len(results) < len(jobs) and (path := folder / str(len(results))).exists():
                results.append(torch.load(path, weights_only=False))
            if len(results) < len(jobs):
                results.append(Failure(f"it crashes with {_status(child.exitcode)}"))
            return results

    def _run_in_child(
        self, folder: Path, request: backends.CompileRequest, jobs: Sequence[Any], action: Any
    ) -> None:
        """Writes any build error to the file `built`, and then one file for each result."""
        try:
            artifact = self._build(folder, request)
        except Exception as error:
            (folder / "built").write_text(errors.explain(error, None))
            return
        (folder / "built").touch()
        for number, job in enumerate(jobs):
            try:
                result = action(artifact, job)
            except Exception as error:
                result = Failure(f"it raises {type(error).__name__}: {error}")
            torch.save(result, folder / str(number))

    def _build(self, folder: Path, request: backends.CompileRequest) -> torch_artifacts.Artifact:
        request = dataclasses.replace(
            request, code=folder / "code", debug_files=folder / "debug", scratch=folder
        )
        backends.compile(self.backend, request)
        outputs = [folder / f"model{suffix}" for suffix in self.suffixes]
        manifest = folder / f"model{SUFFIX}"
        backends.link(self.backend, request.code, request.require_weights(), outputs, manifest)
        # Some bugs show only with several threads.
        return torch_artifacts.load(manifest, threads=len(os.sched_getaffinity(0)), verify=False)


def _status(code: int | None) -> str:
    return signal.Signals(-code).name if code and code < 0 else f"status {code}"
