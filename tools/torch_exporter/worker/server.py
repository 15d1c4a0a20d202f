"""Implements Bazel's JSON worker protocol.

It takes one request at a time. When a build is interrupted, Bazel ends such a worker, but would
leave a multiplexed one running.
"""

import contextlib
import functools
import json
import os
import select
import sys
from pathlib import Path
from typing import Any

from torch_exporter.worker import isolation

_IDLE_SECONDS = int(os.environ.get("TORCH_EXPORTER_IDLE_SECONDS", "1800"))
# The cache is in the execution root, where `bazel clean` removes it.
_CACHE = Path("bazel-out/torch_exporter").absolute()


def serve() -> None:
    # Whatever a library prints must stay out of the responses.
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    timeout = None
    while select.select([0], [], [], timeout)[0]:
        if not (line := sys.stdin.buffer.readline()):
            os._exit(0)
        print(json.dumps(_respond(json.loads(line))), file=responses, flush=True)
        timeout = _IDLE_SECONDS
    # An idle worker restarts to free its memory. Exiting could race with Bazel's next request.
    os.dup2(responses.fileno(), 1)
    os.execv(sys.executable, sys.orig_argv)


def _respond(request: dict[str, Any]) -> dict[str, Any]:
    arguments = request["arguments"]
    label = next((x for x in arguments if x.startswith("--label=")), "=error").partition("=")[2]
    # Bazel shows this log if the worker dies, as it may while it imports.
    if "torch_exporter.cli" not in sys.modules:
        print(f"{label}: starting. If it ends here, it most likely lacks memory.", file=sys.stderr)
    from torch_exporter import cli

    # If warming up fails, the child hits the same error and reports it.
    with contextlib.suppress(Exception, SystemExit), cli.scratch_folder():
        cli.warm_up(cli.parse(arguments))
    status, output = isolation.run(functools.partial(cli.run, arguments, _CACHE))
    if status < 0:
        output += f"{label}: {isolation.cause_of_death(-status)}\n"
    request_id = request.get("requestId", 0)
    return {"exitCode": int(status != 0), "output": output, "requestId": request_id}
