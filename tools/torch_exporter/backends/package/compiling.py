"""Writes the model as Python source. It sees the weights only with `preserve_structure`."""

import dataclasses
import json

from torch_artifacts.testing.cases import CaseFile
from torch_exporter.backends import CompileRequest
from torch_exporter.backends.package import optimizations, original_classes, repro, source
from torch_exporter.backends.package.linking import DETAILS, EXAMPLES, PRESERVED, SOURCE
from torch_exporter.backends.package.state_in_place import write_in_place
from torch_exporter.backends.variants import Plan
from torch_exporter.capture.custom_operators import used_in
from torch_exporter.lowering.padding import pad_before_convolutions

_NO_REPRO = 'raise SystemExit("There is no repro: the model needs its own custom operators.")\n'


def compile(request: CompileRequest) -> None:
    request.require_known_options([])
    graph, signature = request.graph, request.signature
    if path := request.extra_outputs.get("repro"):
        is_plain = not any(used_in(each.program) for each in graph.methods.values())
        plan = Plan(signature)  # With the original code, the request still has its variants.
        text = (
            repro.script(plan.graph(graph, is_modified=False), plan.for_back_end())
            if is_plain
            else _NO_REPRO
        )
        path.write_text(text, encoding="utf-8")
    if request.runs_original_code:
        original_classes.write(request, request.code / PRESERVED)
        return

    pad_before_convolutions(graph)
    specs = {**graph.weights, **optimizations.use_channels_last(graph)}
    optimizations.use_in_place_operators(graph)
    mutated = {name: write_in_place(graph.methods[name]) for name in signature.methods}
    flattened = source.flatten(graph, signature, {name: name for name in mutated}, mutated)
    (request.code / SOURCE).write_text(flattened.text, encoding="utf-8")
    (request.debug_files / SOURCE).write_text(flattened.text, encoding="utf-8")
    tensors = {
        kind: {
            attribute: {"name": name, "spec": dataclasses.asdict(specs[name])}
            for attribute, name in names.items()
        }
        for kind, names in (("weights", flattened.weights), ("state", flattened.state))
    }
    details = {"tensors": tensors, "needs_recovery": any(mutated.values())}
    (request.code / DETAILS).write_text(json.dumps(details))
    CaseFile(list(request.examples)).write(request.code / EXAMPLES)
