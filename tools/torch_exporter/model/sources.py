"""Imports the model's code from a tree that is laid out like Bazel's runfiles."""

import importlib.metadata
import importlib.util
import os
import re
import sys
from pathlib import Path
from types import ModuleType

import torch_sdk_check
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.model.spec import ModelSpec


def stage(listing: Path, root: Path) -> Path:
    """Symlinks the listed source and generated files into one tree, and returns its root."""
    for line in os.fsdecode(listing.read_bytes()).split("\n"):
        if line:
            name, *places = line.split("\t")
            source = next(filter(os.path.exists, places), places[0])
            link = Path(os.path.normpath(root / name))
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.is_symlink():
                link.symlink_to(os.path.abspath(source))
            if name.endswith(".repo_mapping"):  # The runfiles library reads it from the root.
                with (root / "_repo_mapping").open("ab") as mapping:
                    mapping.write(link.read_bytes())
    return root


def import_roots(spec: ModelSpec, root: Path) -> list[str]:
    roots = [os.path.normpath(root / each) for each in spec.imports]
    if spec.runfiles:
        roots += sorted(str(each) for each in root.iterdir() if each.is_dir())
    return list(dict.fromkeys(roots))


def make_importable(spec: ModelSpec, root: Path) -> None:
    """Adds the code of the model and its submodels to `sys.path`, without running any."""
    os.environ["RUNFILES_DIR"] = str(root)
    sys.path += [*import_roots(spec, root), str((root / spec.main).parent)]
    for path in spec.submodels.values():
        make_importable(ModelSpec.read(root / path), root)


def import_main(spec: ModelSpec, root: Path) -> ModuleType:
    """Imports the model's main file as a py_binary would, and returns the module."""
    main = root / spec.main
    if spec.runfiles:
        os.environ["RUNFILES_DIR"] = str(root)
    # These go last, so that the SDK's torch is the only one whatever `deps` brings.
    sys.path += [each for each in import_roots(spec, root) if each not in sys.path]
    _require_one_sdk(import_roots(spec, root))
    with while_doing(f"importing {main.name}"):
        is_importable = spec.module not in sys.modules and _origin(spec.module) == str(main)
        # Added any earlier, this folder would let resnet/resnet.py shadow its own package.
        sys.path.append(str(main.parent))
        if is_importable:
            return importlib.import_module(spec.module)
        # The name is not a valid module name, or is taken, as `tokenize` is by Python's own.
        name = re.sub(r"\W", "_", spec.module) + "_model"
        module_spec = importlib.util.spec_from_file_location(name, main)
        assert module_spec and module_spec.loader, "the rule accepts only .py files"
        module = sys.modules[name] = importlib.util.module_from_spec(module_spec)
        module_spec.loader.exec_module(module)
        return module


def _require_one_sdk(roots: list[str]) -> None:
    """Raises ExportError if `deps` bring another torch, or wheels for another Python."""
    brought = list(importlib.metadata.distributions(path=roots))
    torches = [each for each in brought if each.name == "torch"]
    if problem := torch_sdk_check.second_torch(
        [importlib.metadata.distribution("torch"), *torches]
    ):
        raise ExportError(problem)
    for each in brought:
        if built_for := torch_sdk_check.other_python(each):
            raise ExportError(
                f"The deps bring {each.name} for Python {built_for}, but the SDK has "
                f"3.{sys.version_info.minor}. Lock it for that version too, or call "
                f'`torch_export.sdk(python_version = "{built_for}")` in MODULE.bazel.'
            )


def _origin(name: str) -> str | None:
    """Returns the file that `import name` would read. This imports its parent packages."""
    try:
        found = importlib.util.find_spec(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return None
    return found.origin if found else None
