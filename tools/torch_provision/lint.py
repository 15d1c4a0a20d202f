"""`tools/lint`: runs the pinned linters on all code, and the type checker on the source."""

import argparse
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from torch_provision import bootstrap, conda, sdk
from torch_provision.host import LOCKS, ProvisionError, run, say

_REPOSITORY = LOCKS.parents[1]


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="tools/lint")
    parser.add_argument("--fix", action="store_true", help="apply the automatic fixes")
    fix = parser.parse_args(arguments).fix

    tools = conda.environment(LOCKS / "conda" / "lint.lock", "the linters") / "bin"
    locks = [x for x in sorted(LOCKS.glob("wheels/*.lock")) if not x.stem.startswith("cuda")]
    sites = [sdk.site_packages(lock) for lock in locks]
    python = sdk.python() / "bin" / "python3"
    starlark = _files("*.bzl", "*.bazel", "WORKSPACE")
    buildifier_mode = ["-lint=fix"] if fix else ["-mode=check", "-lint=warn"]
    clang_format_mode = ["-i"] if fix else ["--dry-run", "-Werror"]
    checks: dict[str, list[str | Path]] = {
        "buildifier": [tools / "buildifier", *buildifier_mode, *starlark],
        "ruff check": [tools / "ruff", "check", *(["--fix"] if fix else [])],
        "ruff format": [tools / "ruff", "format", *([] if fix else ["--diff"])],
        "clang-format": [tools / "clang-format", *clang_format_mode, *_files("*.cc", "*.h")],
        "shellcheck": [tools / "shellcheck", *filter(_is_shell_script, _files())],
        "mypy": [python, "-B", "-m", "mypy"],
    }
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [*sites, bootstrap.installers()]))}
    failed = []
    for name, command in checks.items():
        say(f"Running {name}")
        if subprocess.run(command, cwd=_REPOSITORY, env=env).returncode:
            failed.append(name)
    if failed:
        raise ProvisionError(f"{', '.join(failed)} failed. tools/lint --fix corrects formatting.")


def _is_shell_script(name: str) -> bool:
    with (_REPOSITORY / name).open("rb") as file:
        return name.endswith(".sh") or bool(re.match(rb"#!.*\b(ba)?sh\b", file.readline(80)))


def _files(*patterns: str) -> list[str]:
    listing = run(
        ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *patterns],
        cwd=_REPOSITORY,
        failure="tools/lint needs a git checkout.",
    )
    return [name for name in listing.split("\0") if (_REPOSITORY / name).is_file()]
