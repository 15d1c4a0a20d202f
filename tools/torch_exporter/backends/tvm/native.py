"""Links TVM's object files with the pinned compiler."""

import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch_exporter.errors import ExportError


def export(executable: Any, compiler: str, work: Path, library: Path) -> None:
    def link(output: str, objects: Sequence[str]) -> None:
        # libgcc converts float16 for CPUs that cannot, and is linked in so that libc is enough.
        flags = ["-shared", "-static-libgcc", "-Wl,--as-needed,-z,noexecstack,--strip-debug"]
        command = [compiler, *flags, *objects, "-lm", "-o", output]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise ExportError("linking TVM's code failed") from RuntimeError(result.stderr)

    work.mkdir(exist_ok=True)
    executable.export_library(str(library), fcompile=link, workspace_dir=str(work))
