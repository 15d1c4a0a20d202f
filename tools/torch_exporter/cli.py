"""The command line of every build action. docs/exporter.md shows it in use without Bazel."""

import argparse
import contextlib
import functools
import gc
import json
import os
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from torch_exporter import commands, errors, quiet

_VERBOSE_HINT = "--@rules_torch_export//rules/settings:verbose shows the full log."


def run(arguments: Sequence[str], cache: Path | None = None) -> int:
    """Gives the exit status. `cache` is a folder for what depends on the SDK alone."""
    options = parse(arguments)
    with scratch_folder() as scratch, open(os.dup(1), "w") as terminal:
        options.scratch, options.cache = scratch, cache
        options.say = functools.partial(print, file=terminal, flush=True)
        try:
            with contextlib.nullcontext() if options.verbose else quiet.output_discarded():
                warm_up(options)
                gc.enable()
                options.run(options)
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
    return _parser().parse_args(arguments)


def warm_up(options: argparse.Namespace) -> None:
    """All of a command's work that is the same for every model. A worker does it only once."""
    commands.warm_up(options)
    gc.freeze()
    # Tracing makes many objects that live long, and would look them over again and again.
    gc.set_threshold(100_000, 20, 20)


def exit_at_once(status: int) -> NoReturn:
    """Taking torch apart object by object would cost a second."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="torch_exporter_") as scratch:
        # Otherwise torch asks for the user's name, and shares a cache between actions.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/inductor"
        # What a library finds in the user's caches would be an undeclared input.
        os.environ |= {"HOME": scratch, "HF_HUB_OFFLINE": "1"}
        yield Path(scratch)


class _NamedFile(argparse.Action):
    def __call__(self, parser: Any, options: Any, values: Any, option_string: Any = None) -> None:
        name, path = values
        setattr(options, self.dest, [*getattr(options, self.dest), [name, Path(path)]])


@functools.cache
def _parser() -> argparse.ArgumentParser:
    def group() -> argparse.ArgumentParser:
        return argparse.ArgumentParser(add_help=False)

    def paths(parser: argparse.ArgumentParser, **helps: str) -> None:
        for name, text in helps.items():
            parser.add_argument(f"--{name}", type=Path, required=True, help=text)

    common = group()
    common.add_argument("--label", default="error", help="starts each error message")
    common.add_argument("--verbose", action="store_true", help="show the full log")
    tree = group()
    tree.add_argument("--root", type=Path, default=Path(), help="where its paths start")
    tree.add_argument("--files", type=Path, help="lines of 'path under a new root<TAB>file'")
    model = argparse.ArgumentParser(add_help=False, parents=[tree])
    paths(model, model="JSON with the attributes of torch_model")
    narrowing = group()
    narrowing.add_argument("--dims", type=json.loads, default={}, help="JSON: narrower ranges")
    narrowing.add_argument("--methods", type=json.loads, default=[], help="JSON: fewer methods")
    backend = group()
    backend.add_argument("--backend", required=True, help="the back end's Python package")
    named_file: Any = {"nargs": 2, "action": _NamedFile, "default": [], "metavar": ("NAME", "FILE")}
    compiling = argparse.ArgumentParser(add_help=False, parents=[backend, narrowing])
    compiling.add_argument("--extra-input", **named_file)
    compiling.add_argument("--cpu", help="for a back end that makes machine code")
    compiling.add_argument(
        "--cuda-archs", type=int, nargs="*", help="such as 80 86, or none for the back end's choice"
    )
    compiling.add_argument("--on-gpu", action="store_true", help="let the compiler see the GPUs")
    compiling.add_argument("--compiler", default=os.environ.get("CXX", "g++"), help="a g++")
    compiling.add_argument("--settings", type=json.loads, default={}, help="JSON: rule attributes")
    compiling.add_argument("--options", type=json.loads, default={}, help="JSON: rule `options`")

    parser = argparse.ArgumentParser(prog="python -m torch_exporter")
    subparsers = parser.add_subparsers(dest="command", required=True)

    command = subparsers.add_parser("capture", parents=[common, model], help="trace a model")
    paths(command, graph="to write", weights="to write", signature="to write")
    command.set_defaults(run=commands.capture)

    command = subparsers.add_parser("references", parents=[common, model], help="cases to commit")
    paths(command, signature="from capture", output="to write")
    command.set_defaults(run=commands.references)

    command = subparsers.add_parser(
        "cases", parents=[common, model, narrowing], help="cases to test"
    )
    paths(command, signature="from capture", output="to write")
    command.add_argument("--references", type=Path, help="the committed cases; need not exist")
    command.set_defaults(run=commands.cases)

    command = subparsers.add_parser(
        "examples", parents=[common, model, narrowing], help="inputs to pack"
    )
    paths(command, signature="from capture", output="to write")
    command.set_defaults(run=commands.examples)

    command = subparsers.add_parser(
        "calibration", parents=[common, model], help="data to quantize on"
    )
    paths(command, signature="from capture", output="to write")
    command.set_defaults(run=commands.calibration)

    command = subparsers.add_parser(
        "validation-cases", parents=[common, model, narrowing], help="cases to validate on"
    )
    paths(command, signature="from capture", output="to write")
    command.add_argument("--narrowed-to", help="the artifact's `precision` or `quantize`")
    command.set_defaults(run=commands.validation_cases)

    command = subparsers.add_parser("compile", parents=[common, tree, compiling], help="make code")
    paths(command, graph="from capture", signature="from capture", code="the folder to write")
    command.add_argument("--weights", type=Path, help="from capture, to build them into the code")
    for name in ("examples", "calibration"):
        command.add_argument(f"--{name}", type=Path, help="from the command of that name")
    command.add_argument("--model", type=Path, help="as for capture, to package the model's code")
    command.add_argument("--extra-output", **named_file)
    command.add_argument("--debug-files", type=Path, help="the folder for generated source")
    command.set_defaults(run=commands.compile)

    command = subparsers.add_parser("link", parents=[common, backend], help="join code and weights")
    paths(command, code="from compile", weights="from capture", manifest="to write")
    command.add_argument("--outputs", type=Path, nargs="+", required=True, help="artifact first")
    command.set_defaults(run=commands.link)

    command = subparsers.add_parser("validate", parents=[common, tree], help="compare with eager")
    paths(command, manifest="from link", cases="from validation-cases", output="to write, empty")
    command.add_argument("--model", type=Path, help="as for capture, if loading imports its code")
    command.add_argument("--imports", nargs="*", default=[], help="more import roots in --root")
    command.add_argument("--on-gpu", action="store_true", help="let the artifact see the GPUs")
    command.add_argument("--debug-command", help="to name if the artifact is wrong")
    command.set_defaults(run=commands.validate)

    command = subparsers.add_parser(
        "debug", parents=[common, model, compiling], help="find the operator that is wrong"
    )
    paths(command, output="the folder to write the repro to")
    command.add_argument("--case", help="the one case to look at")
    for name in ("--rtol", "--atol", "--min-cosine"):
        command.add_argument(name, type=float, help="as for py_artifact_test")
    command.add_argument("--references", type=Path, help="the committed cases")
    command.add_argument("--suffixes", nargs="+", required=True, help="of the artifact's files")
    command.add_argument("--rule", required=True, help="for the repro's BUILD file")
    command.add_argument("--attributes", type=json.loads, default={}, help="JSON: likewise")
    command.set_defaults(run=commands.debug)

    command = subparsers.add_parser("script", parents=[common, model], help="make TorchScript")
    paths(command, output="to write", manifest="to write", signature="to write")
    command.add_argument("--mode", choices=["script", "trace"], required=True)
    command.add_argument("--artifact", **named_file, help="its keyword, and its manifest")
    command.set_defaults(run=commands.script)

    command = subparsers.add_parser("interface", parents=[common], help="write a typed class")
    paths(command, manifest="from link", output="to write")
    command.add_argument("--place", required=True, help="where the class finds the manifest")
    command.add_argument("--cpp-class", help="the name in C++. Without it, the class is in Python")
    command.set_defaults(run=commands.interface)

    command = subparsers.add_parser("bundle", parents=[common], help="write a tar")
    paths(command, contents="JSON: pairs of a path in the tar and a file", output="to write")
    command.set_defaults(run=commands.bundle)
    return parser
