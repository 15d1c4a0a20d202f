"""Writes tars or a folder, whose bytes depend only on the files' names and contents."""

import contextlib
import json
import os
import posixpath
import shutil
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

_MTIME = 946_684_800  # The year 2000. Some tools take 0 to mean that a time is missing.


def write(output: Path, files: Mapping[str, str]) -> None:
    """Writes `files`, a source for each path in the tar. A repeated source becomes a symlink."""
    files = _expand_folders(files)
    links = _links(files)
    folders = {str(parent) for path in files for parent in Path(path).parents[:-1]}
    mode: Literal["w", "w:xz"] = "w:xz" if output.suffix == ".xz" else "w"
    with tarfile.open(output, mode, format=tarfile.PAX_FORMAT) as archive:
        for path in sorted({*folders, *files}):
            entry = tarfile.TarInfo(path)
            entry.mtime, entry.mode = _MTIME, 0o755
            if path in folders:
                entry.type = tarfile.DIRTYPE
                archive.addfile(entry)
            elif path in links:
                entry.type = tarfile.SYMTYPE
                entry.linkname = posixpath.relpath(f"/{links[path]}", posixpath.dirname(f"/{path}"))
                archive.addfile(entry)
            else:
                with open(files[path], "rb") as stream:
                    # Bazel makes every output executable, and caches lose a source's mode.
                    entry.mode = 0o755 if stream.peek().startswith((b"\x7fELF", b"#!")) else 0o644
                    entry.size = os.fstat(stream.fileno()).st_size
                    archive.addfile(entry, stream)


def write_folder(output: Path, files: Mapping[str, str]) -> None:
    """Does what `write` does, but with hard links, so that each part can be copied alone."""
    copies: dict[str, Path] = {}
    for path, source in _expand_folders(files).items():
        (file := output / path).parent.mkdir(parents=True, exist_ok=True)
        if (first := copies.setdefault(os.path.realpath(source), file)) == file:
            shutil.copy(source, file)
        else:
            file.hardlink_to(first)


def files_of_artifacts(files: Mapping[str, str]) -> set[str]:
    """Returns the paths of the manifests among the files, and of all that those list."""
    found = set()
    for path in (path for path in files if path.endswith(".manifest.json")):
        # A program may have other data with such a name.
        with contextlib.suppress(KeyError, TypeError, ValueError):
            names = [each["name"] for each in json.loads(Path(files[path]).read_bytes())["files"]]
            found |= {path, *(posixpath.join(posixpath.dirname(path), name) for name in names)}
    return found


def _links(files: Mapping[str, str]) -> dict[str, str]:
    """Returns the target of each path that repeats a file, or is a relative link to another."""
    links, first_paths = {}, dict[str, str]()
    for path, source in files.items():
        link = os.readlink(source) if os.path.islink(source) else "/"
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link))
        if target not in files:
            target = first_paths.setdefault(os.path.realpath(source), path)
        if target != path:
            links[path] = target
    return links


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
