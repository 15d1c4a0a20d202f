"""The command line of every build action. Each command is a module in `commands`."""

import argparse
import contextlib
import functools
import gc
import importlib
import os
import pkgutil
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch_exporter import commands, errors, quiet

_VERBOSE_HINT = "--@rules_torch_export//rules/settings:verbose shows the full log."


def run(arguments: Sequence[str], cache: Path | None = None) -> int:
    """Runs a command and returns its exit status. `cache` keeps what depends on the SDK alone."""
    options = parse(arguments)
    with scratch_folder() as scratch, open(os.dup(1), "w") as terminal:
        options.scratch, options.cache = scratch, cache
        options.say = functools.partial(print, file=terminal, flush=True)
        try:
            with contextlib.nullcontext() if options.verbose else quiet.output_discarded():
                warm_up(options)
                gc.enable()
                options.command.run(options)
        except Exception as error:
            if options.verbose:
                traceback.print_exc()
            root = options.root if getattr(options, "model", None) else None
            is_explained = isinstance(error, errors.ExportError) and not error.__cause__
            hint = "" if options.verbose or is_explained else f"\n{_VERBOSE_HINT}"
            print(f"{options.label}: {errors.explain(error, root)}{hint}", file=sys.stderr)
            return 1
    return 0


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Imports the command that the first argument names, and parses the others for it."""
    modules = [each.name for each in pkgutil.iter_modules(commands.__path__)]
    names = [each.replace("_", "-") for each in modules if not each.startswith("_")]
    chooser = argparse.ArgumentParser(prog="python -m torch_exporter")
    chooser.add_argument("command", choices=names, help="add --help after it for its arguments")
    name = chooser.parse_args(arguments[:1]).command
    command = importlib.import_module(f"{commands.__name__}.{name.replace('-', '_')}")
    parser = argparse.ArgumentParser(prog=f"{chooser.prog} {name}", description=command.__doc__)
    parser.add_argument("--label", default="error", help="starts each error message")
    parser.add_argument("--verbose", action="store_true", help="show the full log")
    command.add_arguments(parser)
    return parser.parse_args(arguments[1:], argparse.Namespace(command=command))


def warm_up(options: argparse.Namespace) -> None:
    """Does the part of a command that is the same for every model. A worker does it only once."""
    if hasattr(options.command, "warm_up"):
        options.command.warm_up(options)
    gc.freeze()
    # Tracing makes many objects that live long, which the collector would scan again and again.
    gc.set_threshold(100_000, 20, 20)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields a temporary folder, which also stands in for the home folder and torch's caches."""
    with tempfile.TemporaryDirectory(prefix="torch_exporter_") as scratch:
        # Otherwise torch asks for the user's name, and shares a cache between actions.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/inductor"
        # What a library finds in the user's caches would be an undeclared input.
        os.environ |= {"HOME": scratch, "HF_HUB_OFFLINE": "1"}
        yield Path(scratch)
