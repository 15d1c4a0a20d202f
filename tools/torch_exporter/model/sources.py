"""Imports the model's code from a tree that is laid out like Bazel's runfiles."""

import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from torch_exporter.errors import while_doing
from torch_exporter.model.spec import ModelSpec


def stage(listing: Path, root: Path) -> Path:
    """Links the declared files into one tree, where generated and written files lie together."""
    for line in os.fsdecode(listing.read_bytes()).split("\n"):
        if line:
            name, source = line.split("\t")
            link = Path(os.path.normpath(root / name))
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.is_symlink():
                link.symlink_to(os.path.abspath(source))
    return root


def import_main(spec: ModelSpec, root: Path) -> ModuleType:
    main = root / spec.main
    roots = [str(main.parent), *(os.path.normpath(root / each) for each in spec.imports)]
    if spec.runfiles:
        os.environ["RUNFILES_DIR"] = str(root)
        roots += sorted(str(each) for each in root.iterdir() if each.is_dir())
    # These go last, so that the SDK's torch is the only one whatever `deps` brings.
    sys.path += [each for each in dict.fromkeys(roots) if each not in sys.path]
    # A model in a top-level tokenize.py must not replace the standard module.
    name = spec.module
    if name in sys.modules or name in sys.stdlib_module_names:
        name += "_model"
    module_spec = importlib.util.spec_from_file_location(name, main)
    assert module_spec and module_spec.loader, "the rule accepts only .py files"
    module = sys.modules[name] = importlib.util.module_from_spec(module_spec)
    with while_doing(f"importing {main.name}"):
        module_spec.loader.exec_module(module)
    return module
