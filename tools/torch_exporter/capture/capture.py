"""The TorchCapture action: traces every method of a model, and checks the result."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from torch_artifacts.signature import PRECISIONS, Signature, dtype_name
from torch_exporter.capture import graph_json
from torch_exporter.capture.eager_check import first_mismatch
from torch_exporter.capture.files import write_weights
from torch_exporter.capture.graph import Graph, MethodGraph, WeightSpec, all_nodes
from torch_exporter.capture.input_shapes import spec_of
from torch_exporter.capture.tracing import Traced
from torch_exporter.capture.variants import Variants
from torch_exporter.model import random_weights
from torch_exporter.model.user_model import UserModel


@dataclasses.dataclass(frozen=True)
class Capture:
    graph: Graph
    signature: Signature
    tensors: Mapping[str, torch.Tensor]
    weights_source: Mapping[str, Any]

    def write(self, graph: Path, weights: Path, signature: Path) -> None:
        """Writes three separate files, so that each later action depends only on what it needs."""
        graph.write_text(graph_json.dumps(self.graph))
        signature.write_text(json.dumps(self.signature.to_json(), indent=2) + "\n")
        write_weights(weights, self.tensors, self.weights_source)


def capture(model: UserModel) -> Capture:
    """Returns the model's graph, signature and weights, or raises ExportError."""
    random_names = random_weights.find(model)
    methods = {name: Variants(model, name) for name in model.methods}
    while True:
        captured = _assemble(model, methods)
        random_weights.reject(model, random_names, captured.tensors.values())
        if not (
            found := first_mismatch(model, captured.signature, captured.graph, captured.tensors)
        ):
            return dataclasses.replace(captured, weights_source=model.weights_source())
        methods[found.method].split(found.variant, found.error)


def _assemble(model: UserModel, methods: Mapping[str, Variants]) -> Capture:
    traces = {
        x: y for each in methods.values() for x, y in zip(each.names(), each.traces, strict=True)
    }
    tensors, graphs = _share_tensors(model.module, traces)
    state = list(dict.fromkeys(name for graph in graphs.values() for name in graph.writes))
    signatures = {}
    for name, variants in methods.items():
        reads = {read for each in variants.names() for read in graphs[each].reads}
        used = tuple(piece for piece in state if piece in reads)
        signatures[name] = dataclasses.replace(variants.signature(), state=used)
    signature = Signature(
        dims=model.spec.used_dims(signatures.values()),
        state=tuple(spec_of(name, tensors[name], tuple(tensors[name].shape)) for name in state),
        methods=signatures,
    )
    weights = {name: WeightSpec.of(tensor) for name, tensor in tensors.items()}
    graph = Graph(graphs, weights, _precision(each.program for each in traces.values()))
    return Capture(graph, signature, tensors, {})


def _share_tensors(
    model: torch.nn.Module, traces: Mapping[str, Traced]
) -> tuple[dict[str, torch.Tensor], dict[str, MethodGraph]]:
    """Returns the tensors in use and the methods' graphs, with one name for each tied tensor."""

    def identity(tensor: torch.Tensor) -> object:
        return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    names: dict[object, str] = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        names.setdefault(identity(tensor), name)
    tensors: dict[str, torch.Tensor] = {}
    methods = {}
    for method, traced in traces.items():
        paths = {
            path: names.setdefault(identity(tensor), f"{method}:{path}")
            for path, tensor in traced.reads.items()
        }
        placeholders = traced.program.graph.find_nodes(op="placeholder")
        reads = [
            paths[path] if node.users or path in traced.writes else None
            for path, node in zip(paths, placeholders, strict=False)
        ]
        for read, tensor in zip(reads, traced.reads.values(), strict=True):
            if read:
                tensors.setdefault(read, tensor)
        writes = [paths[path] for path in traced.writes]
        methods[method] = MethodGraph(traced.program, reads, writes)
    return tensors, methods


def _precision(programs: Iterable[torch.export.ExportedProgram]) -> str:
    """Returns the least precise float dtype that any operator returns."""
    nodes = (node for program in programs for node in all_nodes(program.graph_module))
    values = (node.meta.get("val") for node in nodes if node.op == "call_function")
    used = {dtype_name(value.dtype) for value in values if isinstance(value, torch.Tensor)}
    return next((name for name in PRECISIONS if name in used), "float32")
