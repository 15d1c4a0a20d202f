"""Runs each check in processes of its own, so that a crash or a hang stops no other."""

import contextlib
import dataclasses
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
Command = Sequence[str | Path]
_MAX_DETAILS_LENGTH = 240
_CAUSE = re.compile(r"^(error: |case '|FAILED .*Error|[\w.]*(Error|Exception)\b).*", re.MULTILINE)


@dataclasses.dataclass(frozen=True, order=True)
class Row:
    check: str
    result: str
    details: str = ""


class Runner:
    def __init__(self, logs: Path, only: str, deadline: float) -> None:
        self._logs, self._only = logs, re.compile(only)
        self.deadline = deadline  # On the clock of time.monotonic().
        self.rows: list[Row] = []

    def has_passed(self, check: str) -> bool:
        return any((row.check, row.result) == (check, PASSED) for row in self.rows)

    def add(self, row: Row) -> None:
        if self._only.search(row.check):
            self.rows.append(row)
            print(f"{row.result:8}{row.check}", file=sys.stderr, flush=True)

    def run(
        self, check: str, *commands: Command, needs: Sequence[str] = (), shows_output: bool = False
    ) -> None:
        """Runs the commands in order and adds a row. The checks in `needs` must have passed."""
        if not self._only.search(check):
            return
        if missing := [each for each in needs if not self.has_passed(each)]:
            return self.add(Row(check, SKIPPED, f"it needs '{missing[0]}'"))
        if time.monotonic() > self.deadline:
            return self.add(Row(check, SKIPPED, "no time was left"))
        log = self._logs / (re.sub(r"\W+", "_", check) + ".log")
        log.write_bytes(b"")
        for command in commands:
            if problem := self._run_command(command, log):
                return self.add(Row(check, FAILED, problem))
        self.add(Row(check, PASSED, _last_line(log) if shows_output else ""))

    def _run_command(self, command: Command, log: Path) -> str | None:
        """Runs one command, and returns why it failed, or None if it succeeded."""
        with log.open("a") as output:
            try:
                child = subprocess.Popen(command, stdout=output, stderr=output, process_group=0)
            except OSError as error:
                return str(error)
        try:
            status = child.wait(max(self.deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            return "it was still running when the time was up"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # This also ends any compiler it started.
            child.wait()
        if status < 0:
            return f"it crashed with {signal.Signals(-status).name}"
        causes = (each[0] for each in _CAUSE.finditer(log.read_text(errors="replace")))
        return ("; ".join(list(causes)[:2]) or _last_line(log) or "it failed") if status else None

    def table(self) -> str:
        lines = ["| Check | Result | Details |", "| --- | --- | --- |"]
        for row in sorted(self.rows):
            details = row.details[:_MAX_DETAILS_LENGTH].replace("|", "\\|")
            lines.append(f"| {row.check} | {row.result} | {details} |")
        return "\n".join([*lines, ""])


def _last_line(log: Path) -> str:
    return log.read_text(errors="replace").strip().rpartition("\n")[2]
