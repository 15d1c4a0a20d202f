"""`tools/update_locks`: writes a `.lock` beside each `.in` under tools/locks."""

import argparse
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from torch_provision import bootstrap, conda, wheels
from torch_provision.host import LOCKS, PYTHON_VERSIONS, ProvisionError, say

_HEADER = "# Written by tools/update_locks.\n"
_BASE_GROUPS = ["numpy", "torch", "cuda"]  # Each group leaves out the packages of those before it.
_OLDEST_HOST_PYTHON = "3.10"


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="tools/update_locks")
    parser.add_argument("--upgrade", action="store_true", help="move to the newest versions")
    upgrade = parser.parse_args(arguments).upgrade

    with tempfile.TemporaryDirectory() as scratch:
        locks = _conda_locks(upgrade) | _wheel_locks(Path(scratch), upgrade)
    # Nothing is written before this, so that a failure leaves the locks consistent.
    for lock, text in locks.items():
        lock.write_text(_HEADER + text)


def _left_out(source: Path) -> list[str]:
    """Returns the packages that an .in file names after `# Leave out:`."""
    return " ".join(re.findall(r"(?m)^# Leave out:(.*)", source.read_text())).split()


def _conda_locks(upgrade: bool) -> dict[Path, str]:
    locks = {}
    for source in sorted(LOCKS.glob("conda/*.in")):
        say(f"Resolving conda/{source.name}")
        lock = source.with_suffix(".lock")
        specs = [line.partition("#")[0].strip() for line in source.read_text().splitlines()]
        keep = lock if lock.exists() and not upgrade else None
        locks[lock] = conda.solve(
            [spec for spec in specs if spec], keep=keep, leave_out=_left_out(source)
        )
    return locks


def _wheel_locks(scratch: Path, upgrade: bool) -> dict[Path, str]:
    """Returns each lock's text. Groups are resolved together, so that they can share a process."""

    def starting_from(name: str, locks: Sequence[Path]) -> Path:
        """Returns a scratch lock that holds the current versions, which uv will try to keep."""
        kept = [] if upgrade else [lock.read_text() for lock in locks if lock.exists()]
        (scratch / name).write_text("".join(kept))
        return scratch / name

    say("Resolving wheels")
    python_version = PYTHON_VERSIONS[0]
    installers = starting_from("bootstrap.txt", [bootstrap.LOCK])
    wheels.resolve([LOCKS / "bootstrap.in"], installers, python_version=_OLDEST_HOST_PYTHON)
    locks = {bootstrap.LOCK: installers.read_text()}

    # Each of these runs in a process of its own, so its versions need not fit the others'.
    for source in [LOCKS / "drills.in", *sorted(LOCKS.glob("triton/*.in"))]:
        output = starting_from(f"{source.stem}.txt", [lock := source.with_suffix(".lock")])
        is_code = source.stem != "triton_server"
        wheels.resolve([source], output, python_version=python_version, with_dependencies=is_code)
        locks[lock] = output.read_text()

    base = [LOCKS / "wheels" / f"{name}.in" for name in _BASE_GROUPS]
    groups = base + sorted(set(LOCKS.glob("wheels/*.in")) - set(base))
    everything = starting_from("all.txt", [group.with_suffix(".lock") for group in groups])
    wheels.resolve(groups, everything, python_version=python_version)
    _require_same_packages(groups, everything)
    cuda = set(filter(wheels.is_cuda, wheels.package_names(everything.read_text())))
    in_base: set[str] = set()
    for group in groups:
        output = scratch / f"{group.stem}.lock"
        leave_out = {"torch": in_base | cuda, "cuda": in_base - {"torch"}}.get(group.stem, in_base)
        wheels.resolve(
            [group],
            output,
            python_version=python_version,
            constraints=everything,
            leave_out=[*leave_out, *_left_out(group)],
        )
        locks[group.with_suffix(".lock")] = output.read_text()
        if group in base:
            in_base.update(wheels.package_names(output.read_text()))
    return locks


def _require_same_packages(groups: Sequence[Path], lock: Path) -> None:
    """One lock serves every Python version, so each must have its wheels and need no others."""
    locked = set(wheels.package_names(lock.read_text()))
    for version in PYTHON_VERSIONS[1:]:
        output = lock.with_name(f"{version}.txt")
        wheels.resolve(groups, output, python_version=version, constraints=lock)
        if more := set(wheels.package_names(output.read_text())) - locked:
            raise ProvisionError(f"Python {version} also needs {more}. Add them to an .in file.")
