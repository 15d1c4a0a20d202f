"""Reads this process's resident memory, in bytes."""

import contextlib
import re
import types
from pathlib import Path


def status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@contextlib.contextmanager
def peak_growth():
    """Yields an object whose `bytes` are then how far the peak rose within the block."""
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak to the present size.
    before, growth = status("VmRSS"), types.SimpleNamespace()
    yield growth
    growth.bytes = status("VmHWM") - before
