"""Helpers that every installer uses: the folder of locks, messages and child processes."""

import concurrent.futures
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

LOCKS = Path(__file__).resolve().parents[1] / "locks"
PYTHON_VERSIONS = ("3.11", "3.12", "3.13")  # The first is the default.
# Matches the secrets in a URL: conda's token, as in /t/<token>/, and a user name with its password.
_SECRET = re.compile(r"(?<=/t/)[^/\s]+|(?<=://)[^/\s]+(?=@)")


class ProvisionError(Exception):
    """A failure whose message tells the user what to do. It never shows a URL's secrets."""

    def __str__(self) -> str:
        return _SECRET.sub("****", super().__str__())


def say(message: str) -> None:
    """Reports progress. Standard output is left to Bazel, whose callers parse it."""
    print(message, file=sys.stderr, flush=True)


def run(
    command: Sequence[str | Path],
    *,
    failure: str,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    progress: str | None = None,
) -> str:
    """Returns the command's output. Raises ProvisionError with `failure` if the command fails.

    Its messages that start with `progress` are shown as they come.
    """
    try:
        process = subprocess.Popen(
            command,
            env={**os.environ, **(env or {})},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise ProvisionError(f"{failure}\n{error}") from error
    with process, concurrent.futures.ThreadPoolExecutor(1) as reader:
        assert process.stdout and process.stderr
        output, messages = reader.submit(process.stdout.read), ""
        for line in process.stderr:
            messages += line
            if progress and line.startswith(progress):
                say(f"  {line.rstrip()}")
    if process.returncode:
        raise ProvisionError(f"{failure}\n{output.result()}{messages}".rstrip())
    return output.result()
