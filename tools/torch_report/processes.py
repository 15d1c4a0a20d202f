"""Runs each `Worker` in its own process, which is suspended except while it answers a request."""

import ctypes
import multiprocessing
import os
import signal
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

from torch_artifacts.errors import LoadError
from torch_exporter.errors import ExportError, explain
from torch_report.runners import Job
from torch_report.worker import Worker

_Arguments = TypeVarTuple("_Arguments")
_Answer = TypeVar("_Answer")
# Forking is faster, but would count the pages of torch's libraries in a candidate's peak memory.
START_METHOD = "spawn"
_PR_SET_PDEATHSIG = 1
_LOG_TAIL_CHARACTERS = 500


class CandidateError(Exception):
    """The candidate cannot do what was asked. The message says why."""


class WorkerProcess:
    def __init__(self, job: Job, *, verbose: bool) -> None:
        descriptor, name = tempfile.mkstemp(dir=job.scratch)
        os.close(descriptor)
        self._log = Path(name)
        context: Any = multiprocessing.get_context(START_METHOD)
        self._connection, child_end = context.Pipe()
        log = None if verbose else self._log
        self._process = context.Process(target=_serve, args=(job, child_end, log))
        self._process.start()
        child_end.close()

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()

    def ask(self, request: Callable[[Worker, *_Arguments], _Answer], *args: *_Arguments) -> _Answer:
        """Calls a method of the worker. Raises CandidateError if it fails or the process dies."""
        self._signal(signal.SIGCONT)
        try:
            self._connection.send((request, args))
            answer: _Answer | CandidateError = self._connection.recv()
        except (EOFError, ConnectionError):
            raise CandidateError(self._exit_reason()) from None
        # Thread pools spin for a while after a call, and would slow the next candidate.
        self._signal(signal.SIGSTOP)
        if isinstance(answer, CandidateError):
            raise answer
        return answer

    def _signal(self, number: int) -> None:
        if self._process.pid and self._process.is_alive():
            os.kill(self._process.pid, number)

    def _exit_reason(self) -> str:
        self._process.join()
        code = self._process.exitcode or 0
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
        hint = " The machine may have run out of memory." if code == -signal.SIGKILL else ""
        output = self._log.read_text(errors="replace").strip()[-_LOG_TAIL_CHARACTERS:]
        return f"its process ended with {how}.{hint} {output}".strip()


def _serve(job: Job, connection: Connection, log: Path | None) -> None:
    # Has Linux kill this process when its parent ends, or a suspended one would stay forever.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if log:
        descriptor = os.open(log, os.O_WRONLY)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
    worker = Worker(job)
    while True:
        request, args = connection.recv()
        answer: Any
        try:
            answer = request(worker, *args)
        except Exception as error:
            traceback.print_exc()
            answer = CandidateError(_reason(error))
        connection.send(answer)


def _reason(error: Exception) -> str:
    if isinstance(error, ExportError):
        return explain(error, None)
    return str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {error}"
