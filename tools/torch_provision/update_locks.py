"""`tools/update_locks`: writes a `.lock` beside each `.in` under tools/locks."""

import argparse
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from torch_provision import bootstrap, conda, wheels
from torch_provision.host import LOCKS, say

_HEADER = "# Written by tools/update_locks.\n"
_BASE_GROUP = "torch"
_OLDEST_HOST_PYTHON = "3.10"


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="tools/update_locks")
    parser.add_argument("--upgrade", action="store_true", help="move to the newest versions")
    upgrade = parser.parse_args(arguments).upgrade

    with tempfile.TemporaryDirectory() as scratch:
        locks = _conda_locks(upgrade)
        python = re.search(r"/python-(\d+\.\d+)", locks[LOCKS / "conda" / "python.lock"])
        assert python, "conda/python.in must name python"
        locks |= _wheel_locks(Path(scratch), python[1], upgrade)
    # Nothing is written before this, so that a failure leaves the locks consistent.
    for lock, text in locks.items():
        lock.write_text(_HEADER + text)


def _conda_locks(upgrade: bool) -> dict[Path, str]:
    locks = {}
    for source in sorted(LOCKS.glob("conda/*.in")):
        say(f"Resolving conda/{source.name}")
        lock = source.with_suffix(".lock")
        specs = [line.partition("#")[0].strip() for line in source.read_text().splitlines()]
        keep = lock if lock.exists() and not upgrade else None
        locks[lock] = conda.solve([spec for spec in specs if spec], keep=keep)
    return locks


def _wheel_locks(scratch: Path, python_version: str, upgrade: bool) -> dict[Path, str]:
    """Returns each lock's text. Groups are resolved together, so that they can share a process."""

    def starting_from(name: str, locks: Sequence[Path]) -> Path:
        """Returns a scratch lock that holds the current versions, which uv will try to keep."""
        kept = [] if upgrade else [lock.read_text() for lock in locks if lock.exists()]
        (scratch / name).write_text("".join(kept))
        return scratch / name

    say("Resolving wheels")
    installers = starting_from("bootstrap.txt", [bootstrap.LOCK])
    wheels.resolve([LOCKS / "bootstrap.in"], installers, python_version=_OLDEST_HOST_PYTHON)
    locks = {bootstrap.LOCK: installers.read_text()}

    # Each of these runs in a process of its own, so its versions need not fit the others'.
    for source in [LOCKS / "drills.in", *sorted(LOCKS.glob("triton/*.in"))]:
        output = starting_from(f"{source.stem}.txt", [lock := source.with_suffix(".lock")])
        is_code = source.stem != "triton_server"
        wheels.resolve([source], output, python_version=python_version, with_dependencies=is_code)
        locks[lock] = output.read_text()

    groups = sorted(LOCKS.glob("wheels/*.in"), key=lambda path: path.stem != _BASE_GROUP)
    everything = starting_from("all.txt", [group.with_suffix(".lock") for group in groups])
    wheels.resolve(groups, everything, python_version=python_version)
    in_base: list[str] = []
    for group in groups:
        output = scratch / f"{group.stem}.lock"
        wheels.resolve(
            [group],
            output,
            python_version=python_version,
            constraints=everything,
            leave_out=in_base,
        )
        if group.stem == _BASE_GROUP:
            in_base = wheels.package_names(output)
        locks[group.with_suffix(".lock")] = output.read_text()
    return locks
