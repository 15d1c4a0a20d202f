"""Finds whether Bazel can download modules from a registry, as a workspace's own Bazel would."""

import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from torch_provision import cache
from torch_provision.host import LOCKS, say

_PATIENCE = 60  # In seconds. A firewall may drop packets and never answer.
_SECONDS_BETWEEN_TRIES = 24 * 3600


def is_reachable(bazel: Sequence[str], workspace: Path, arguments: Sequence[str]) -> bool:
    """Tries to fetch rules_python. A success is remembered, and a failure for a day."""
    flags = _registry_flags(workspace, arguments)
    answer = cache.ensure(cache.location("registry", *flags), lambda _: None)
    yes, no = answer / "reachable", answer / "unreachable"
    if yes.exists() or (no.exists() and time.time() - no.stat().st_mtime < _SECONDS_BETWEEN_TRIES):
        return yes.exists()
    say("Checking whether Bazel's registry can be reached")
    (yes if _can_fetch(bazel, flags) else no).touch()
    if no.exists() and not yes.exists():
        say("It cannot, so modules come from Debian. TORCH_EXPORT_MODULES=registry overrides that.")
    return yes.exists()


def _registry_flags(workspace: Path, arguments: Sequence[str]) -> list[str]:
    """Returns the flags that name a registry or a mirror, in the usual rc files and the command."""
    files = [
        Path("/etc/bazel.bazelrc"),
        *sorted(workspace.glob("*.bazelrc")),
        Path.home() / ".bazelrc",
    ]
    text = "\n".join([*(x.read_text(errors="replace") for x in files if x.is_file()), *arguments])
    pattern = r"--(registry|(?:experimental_)?downloader_config)[=\s]+[\"']?([^\s\"']+)"
    found = re.findall(pattern, re.sub(r"(?m)^\s*#.*", "", text))
    places = ((name, value.replace("%workspace%", str(workspace))) for name, value in found)
    return [f"--{name}={x if name == 'registry' else workspace / x}" for name, x in places]


def _can_fetch(bazel: Sequence[str], flags: Sequence[str]) -> bool:
    ours = (LOCKS.parents[1] / "MODULE.bazel").read_text()
    with tempfile.TemporaryDirectory() as scratch:
        (workspace := Path(scratch, "workspace")).mkdir()
        (dependency,) = re.findall(r'bazel_dep\(name = "rules_python".*', ours)
        (workspace / "MODULE.bazel").write_text(dependency)
        startup = ["--batch", "--ignore_all_rc_files", f"--output_base={scratch}/out"]
        fetch = ["fetch", "--repo=@rules_python", "--noenable_workspace", *flags]
        command = [*bazel, *startup, *fetch]
        try:
            result = subprocess.run(command, cwd=workspace, capture_output=True, timeout=_PATIENCE)
        except subprocess.TimeoutExpired:
            return False
    return result.returncode == 0
