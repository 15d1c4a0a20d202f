"""Finds the operator at which an artifact diverges from eager PyTorch, and writes a repro."""

import argparse
import json
import os
from pathlib import Path

from torch_exporter.commands import add_paths, compile
from torch_exporter.commands._model import add_model, load_model
from torch_exporter.debugging.debugger import Debugger
from torch_exporter.debugging.runner import Runner
from torch_exporter.hardware import runnable_levels

warm_up = compile.warm_up


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    compile.add_rule_attributes(parser)
    add_paths(parser, output="the folder to write the repro to")
    parser.add_argument("--case", help="the one case to look at")
    for name in ("--rtol", "--atol", "--min-cosine"):
        parser.add_argument(name, type=float, help="as for py_artifact_test")
    parser.add_argument("--references", type=Path, help="the committed cases")
    parser.add_argument("--suffixes", nargs="+", required=True, help="of the artifact's files")
    parser.add_argument("--rule", required=True, help="FILE.bzl%%MACRO, for the repro's BUILD file")
    parser.add_argument("--attributes", type=json.loads, default={}, help="the rule's, as JSON")


def run(options: argparse.Namespace) -> None:
    options.cache = options.scratch / "cache"  # Bisecting compiles many times.
    tolerances = {name: getattr(options, name) for name in ("atol", "min_cosine", "rtol")}
    output = Path(os.environ.get("BUILD_WORKING_DIRECTORY", ""), options.output)
    model, narrowing = load_model(options), (options.dims, options.methods)
    levels = [options.cpu, *options.other_cpus]
    runnable = (runnable_levels(levels) if options.other_cpus else []) or levels[:1]
    for cpu in runnable:
        if len(runnable) > 1:
            options.say(f"Checking the code for {cpu}.")
        options.cpu, options.other_cpus = cpu, [each for each in levels if each != cpu]
        make_request = compile.partial_request(options)
        runner = Runner(options.backend, options.suffixes, options.scratch, make_request)
        attributes = options.attributes | ({"cpu": cpu} if len(levels) > 1 else {})
        debugger = Debugger(runner, tolerances, options.rule, attributes, output, options.say)
        if not debugger.run(model, options.root, narrowing, options.references, options.case):
            return
