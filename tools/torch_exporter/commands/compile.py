"""Compiles a graph with one back end, into a folder of code for `link`."""

import argparse
import functools
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from torch_artifacts.testing.cases import CaseFile
from torch_exporter import backends, blockers
from torch_exporter.capture import graph_json, warmup
from torch_exporter.capture.files import Weights
from torch_exporter.commands import add_named_files, add_narrowing, add_paths
from torch_exporter.commands._model import add_model, load_model, signatures


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rule_attributes(parser)
    add_model(parser, required=False)
    add_paths(parser, graph="from capture", signature="from capture", code="the folder to write")
    parser.add_argument("--weights", type=Path, help="from capture, to build them into the code")
    for name in ("examples", "calibration"):
        parser.add_argument(f"--{name}", type=Path, help="from the command of that name")
    add_named_files(parser, "--extra-output", "one more file for the back end to write")
    parser.add_argument("--debug-files", type=Path, help="the folder for generated source")
    parser.add_argument("--record-blockers", action="store_true", help="leave them to `explain`")


def add_rule_attributes(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments that say how to compile. `debug` takes them too."""
    parser.add_argument("--backend", required=True, help="the back end's Python package")
    add_narrowing(parser)
    add_named_files(parser, "--extra-input", "one more file for the back end to read")
    parser.add_argument("--cpu", help="for a back end that makes machine code")
    parser.add_argument("--other-cpus", nargs="*", default=[], help="the artifact's other levels")
    parser.add_argument("--cuda-archs", type=int, nargs="*", help="such as 80 86; may be empty")
    parser.add_argument("--on-gpu", action="store_true", help="let the compiler see the GPUs")
    parser.add_argument("--compiler", default=os.environ.get("CXX", "g++"), help="a g++")
    parser.add_argument("--settings", type=json.loads, default={}, help="JSON: rule attributes")
    parser.add_argument("--options", type=json.loads, default={}, help="JSON: rule `options`")


def partial_request(options: argparse.Namespace) -> Callable[..., backends.CompileRequest]:
    """Returns CompileRequest's constructor, with the rule's attributes filled in."""
    return functools.partial(
        backends.CompileRequest,
        code=options.scratch,
        debug_files=options.scratch,
        scratch=options.scratch,
        cache=options.cache,
        cpu=options.cpu,
        other_cpus=options.other_cpus,
        cuda_archs=options.cuda_archs and sorted(set(options.cuda_archs)),
        compiler=os.path.abspath(shutil.which(options.compiler) or options.compiler),
        settings=options.settings,
        options=options.options,
        extra_inputs=dict(options.extra_input),
    )


def warm_up(options: argparse.Namespace) -> None:
    warmup.warm_up()
    backends.warm_up(options.backend, "compiling")


def run(options: argparse.Namespace) -> None:
    # The model comes first, since its code may define operators that the graph uses.
    model = load_model(options) if options.model else None
    model_signature, signature = signatures(options)
    request = partial_request(options)(
        graph=graph_json.loads(options.graph.read_text(), with_model=bool(model)),
        signature=signature,
        model_signature=model_signature,
        code=options.code,
        debug_files=options.debug_files or options.scratch / "debug",
        extra_outputs=dict(options.extra_output),
        weights=Weights(options.weights) if options.weights else None,
        examples=CaseFile.read(options.examples).cases if options.examples else (),
        calibration=CaseFile.read(options.calibration).cases if options.calibration else (),
        model=model,
    )
    try:
        backends.compile(options.backend, request)
    except blockers.Blocked as blocked:
        if not options.record_blockers:
            raise
        blocked.write(request.code / blockers.RECORD)
        for path in request.extra_outputs.values():
            path.touch()
