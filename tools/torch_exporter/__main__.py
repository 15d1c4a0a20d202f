"""Runs one command, or serves Bazel as a persistent worker."""

import gc
import os
import sys
from pathlib import Path

from torch_exporter import numerics

# Importing torch makes millions of objects and no garbage.
gc.disable()
arguments = sys.argv[1:]
if len(arguments) == 1 and arguments[0].startswith("@"):
    arguments = os.fsdecode(Path(arguments[0][1:]).read_bytes()).split("\n")[:-1]
numerics.pin(hide_gpus="--on-gpu" not in arguments)

# These imports come late, since torch reads the pinned settings on import.
if arguments == ["--persistent_worker"]:
    from torch_exporter.worker import server

    server.serve()
else:
    from torch_exporter import cli

    status = cli.run(arguments)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # Finalizing the interpreter would take a second once torch is loaded.
