"""Follows docs/tutorial.md: writes its files and runs its commands, in order."""

import json
import re
import tempfile
from pathlib import Path

from workspaces import CHECKOUT, Workspace


def follow(workspace):
    """Yields all that each command prints."""
    page = (CHECKOUT / "docs/tutorial.md").read_text()
    for language, text in re.findall(r"(?s)```(\w+)\n(.*?)```", page):
        named = re.match(r"(?:#|//) ([\w.]+)\n", text)
        if named or language == "starlark":
            with (workspace.root / (named[1] if named else "BUILD.bazel")).open("a") as file:
                file.write(text.replace('"../rules_torch_export"', json.dumps(str(CHECKOUT))))
        else:
            for command in re.findall(r"(?m)^bazel ([^#\n]*)", text):
                yield workspace.bazel(*command.split())


def test_both_programs_print_the_same_class():
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Workspace(Path(scratch, "tutorial"), Path(scratch, "out"))
        workspace.root.mkdir()
        (workspace.root / ".bazelrc").write_text(f"build '--sandbox_add_mount_pair={CHECKOUT}'\n")
        try:
            *_, tests, from_python, from_cc = follow(workspace)
        finally:
            workspace.bazel("clean", "--expunge")
    assert "3 tests pass" in tests
    assert from_python.split()[-1] == from_cc.split()[-1] and from_cc.split()[-1].isdigit()
