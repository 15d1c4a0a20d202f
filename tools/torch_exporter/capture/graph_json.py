"""Serializes the graph as JSON whose bytes do not depend on weights, comments or paths.

This uses `torch._export.serde`, which is private. torch.export.save would store a copy of the
weights, and an identifier that differs on each run.
"""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any
from unittest import mock

import torch
from torch._export.serde import serialize as serde

from torch_exporter.capture import custom_operators
from torch_exporter.capture.graph import Graph, MethodGraph, WeightSpec, all_nodes
from torch_exporter.errors import ExportError

# The rest of a node's metadata holds source lines and memory addresses.
_KEPT_METADATA = ("val", "unbacked_bindings", "nn_module_stack")


def dumps(graph: Graph) -> str:
    return json.dumps(
        {
            "precision": graph.precision,
            "custom_operators": {
                operator.name(): submodule
                for each in graph.methods.values()
                for operator, submodule in custom_operators.used_in(each.program).items()
            },
            "weights": {name: dataclasses.asdict(spec) for name, spec in graph.weights.items()},
            "methods": {
                name: {"reads": each.reads, "writes": each.writes, "program": _dump(each.program)}
                for name, each in graph.methods.items()
            },
        }
    )


def loads(text: str, *, with_model: bool = False) -> Graph:
    """Parses a graph. Custom operators are an error unless the artifact comes `with_model` code."""
    content = json.loads(text)
    for name, submodule in () if with_model else content["custom_operators"].items():
        raise ExportError(
            f"this back end cannot hold the custom operator {name}"
            + (f" (in submodule '{submodule}')" if submodule else "")
            + ".\nDefine it with torch.library.custom_op, in torch's own operators and with no "
            "branch on their values. Or use torch_package with `preserve_structure = True`."
        )

    def method(name: str) -> MethodGraph:
        stored = content["methods"][name]
        return MethodGraph(_load(stored["program"]), stored["reads"], stored["writes"])

    return Graph(
        methods={name: method(name) for name in content["methods"]},
        copy_of=method,
        weights={name: WeightSpec(**spec) for name, spec in content["weights"].items()},
        precision=content["precision"],
    )


def _dump(program: torch.export.ExportedProgram) -> Any:
    for node in all_nodes(program.graph_module):
        node.meta = {key: node.meta[key] for key in _KEPT_METADATA if key in node.meta}
    # serialize() also pickles the weights, and in torch 2.11 has no argument to leave them out.
    with mock.patch.object(serde, "serialize_torch_artifact", return_value=b""):
        return json.loads(serde.serialize(program).exported_program)


def _load(program: Mapping[str, Any]) -> torch.export.ExportedProgram:
    # torch insists on a value for each weight, though only the graph is ever called.
    dummy = torch.nn.Parameter(torch.empty(0))
    state_dict: Any = {}
    constants: Any = {}
    for spec in program["graph_module"]["signature"]["input_specs"]:
        ((kind, fields),) = spec.items()
        if kind != "user_input":
            is_saved = kind == "parameter" or fields.get("persistent")
            (state_dict if is_saved else constants)[fields[f"{kind}_name"]] = dummy
    encoded = json.dumps(program).encode()
    return serde.deserialize(serde.SerializedArtifact(encoded, state_dict, constants, b""))
