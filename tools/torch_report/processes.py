"""Gives a candidate a process of its own, which runs only while it answers a request."""

import ctypes
import multiprocessing
import os
import signal
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from torch_artifacts.errors import LoadError
from torch_exporter.errors import ExportError, explain
from torch_report.probe import Probe
from torch_report.runners import Job

_Arguments = ParamSpec("_Arguments")
_Answer = TypeVar("_Answer")
_SIGNAL_WHEN_PARENT_ENDS = 1  # For prctl.
_LAST_WORDS = 500  # Characters.


class Failed(Exception):
    """The candidate cannot do what was asked. The message says why."""


class Process:
    def __init__(self, job: Job, *, verbose: bool) -> None:
        descriptor, name = tempfile.mkstemp(dir=job.scratch)
        os.close(descriptor)
        self._log = Path(name)
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        log = None if verbose else self._log
        self._process = context.Process(target=_serve, args=(job, theirs, log))
        self._process.start()
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()

    def ask(
        self,
        request: Callable[Concatenate[Probe, _Arguments], _Answer],
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> _Answer:
        self._signal(signal.SIGCONT)
        try:
            self._connection.send((request, args, kwargs))
            answer: _Answer | Failed = self._connection.recv()
        except (EOFError, ConnectionError):
            raise Failed(self._why_it_ended()) from None
        # Thread pools spin for a while after a call, and would slow the next candidate.
        self._signal(signal.SIGSTOP)
        if isinstance(answer, Failed):
            raise answer
        return answer

    def _signal(self, number: int) -> None:
        if self._process.pid and self._process.is_alive():
            os.kill(self._process.pid, number)

    def _why_it_ended(self) -> str:
        self._process.join()
        code = self._process.exitcode or 0
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
        hint = " The machine may have run out of memory." if code == -signal.SIGKILL else ""
        output = self._log.read_text(errors="replace").strip()[-_LAST_WORDS:]
        return f"its process ended with {how}.{hint} {output}".strip()


def _serve(job: Job, connection: Connection, log: Path | None) -> None:
    # A stopped process would otherwise stay for ever.
    ctypes.CDLL(None).prctl(_SIGNAL_WHEN_PARENT_ENDS, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if log:
        descriptor = os.open(log, os.O_WRONLY)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
    probe = Probe(job)
    while True:
        request, args, kwargs = connection.recv()
        answer: Any
        try:
            answer = request(probe, *args, **kwargs)
        except Exception as error:
            traceback.print_exc()
            answer = Failed(_reason(error))
        connection.send(answer)


def _reason(error: Exception) -> str:
    if isinstance(error, ExportError):
        return explain(error, None)
    return str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"
