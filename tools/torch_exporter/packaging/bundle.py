"""Writes the tar of an artifact_bundle. Its bytes depend only on the files' names and contents."""

import os
import posixpath
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

_MTIME = 946_684_800  # The year 2000. Some tools take 0 to mean that a time is missing.


def write(output: Path, files: Mapping[str, str]) -> None:
    """Writes `files`, a source for each path in the tar. A repeated source becomes a symlink."""
    files = _expand_folders(files)
    first_path: dict[str, str] = {}
    for path, source in files.items():
        first_path.setdefault(source, path)
    folders = {str(parent) for path in files for parent in Path(path).parents[:-1]}
    mode: Literal["w", "w:xz"] = "w:xz" if output.suffix == ".xz" else "w"
    with tarfile.open(output, mode, format=tarfile.PAX_FORMAT) as archive:
        for path in sorted({*folders, *files}):
            entry = tarfile.TarInfo(path)
            entry.mtime, entry.mode = _MTIME, 0o755
            if path in folders:
                entry.type = tarfile.DIRTYPE
                archive.addfile(entry)
            elif (target := first_path[files[path]]) != path:
                entry.type = tarfile.SYMTYPE
                entry.linkname = posixpath.relpath(f"/{target}", posixpath.dirname(f"/{path}"))
                archive.addfile(entry)
            else:
                with open(files[path], "rb") as stream:
                    # Bazel makes every output executable, and caches lose a source's mode.
                    entry.mode = 0o755 if stream.peek().startswith((b"\x7fELF", b"#!")) else 0o644
                    entry.size = os.fstat(stream.fileno()).st_size
                    archive.addfile(entry, stream)


def _expand_folders(files: Mapping[str, str]) -> dict[str, str]:
    expanded = {}
    for path, source in files.items():
        if not os.path.isdir(source):
            expanded[path] = source
        for folder, _, names in sorted(os.walk(source, followlinks=True)):
            for name in sorted(names):
                inner = os.path.join(folder, name)
                expanded[posixpath.join(path, os.path.relpath(inner, source))] = inner
    return expanded
