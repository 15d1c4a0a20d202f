"""Calls an artifact's methods on tensors: in batches, or with an instance for each sequence."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy

from torch_artifacts import arrays
from torch_artifacts.artifact import Artifact
from torch_artifacts.axes import ABSENT
from torch_artifacts.tasks.calls import call_flat
from torch_artifacts.triton import requests
from torch_artifacts.triton.handler import Handler
from torch_artifacts.triton.interface import Interface
from torch_artifacts.triton.sequences import Sequences


class TensorHandler(Handler):
    def __init__(self, artifact: Artifact, interface: Interface, idle_seconds: float) -> None:
        self._artifact, self._interface = artifact, interface
        has_state = artifact.manifest.signature.state
        self._sequences = Sequences(artifact, idle_seconds) if has_state else None

    def read(self, request: Any) -> tuple[Hashable, Any]:
        # This comes first, since Triton starts or ends the sequence even if the request is bad.
        instance = self._sequences.instance_for(request) if self._sequences else self._artifact
        interface, given = self._interface, {each.name(): each for each in request.inputs()}
        method = interface.method_for(requests.parameters(request, ["method"]).get("method"), given)
        inputs = [
            interface.from_triton(spec, requests.array_of(spec, given[name]))
            if name in given
            else numpy.empty(ABSENT, arrays.public_dtype(spec.dtype))
            for name, spec in zip(interface.input_names[method.name], method.inputs, strict=True)
        ]
        shapes = tuple(each.shape[1:] for each in inputs)
        return (instance, method.name, shapes if interface.is_batched else id(request)), inputs

    def run(self, key: Any, contents: Sequence[Any]) -> list[dict[str, Any]]:
        instance, name, _ = key
        if len(contents) == 1:
            results = [call_flat(instance, name, contents[0])]
        else:
            joined = list(map(numpy.concatenate, zip(*contents, strict=True)))
            starts = numpy.cumsum([len(each[0]) for each in contents[:-1]])
            parts = [numpy.split(each, starts) for each in call_flat(instance, name, joined)]
            results = list(map(list, zip(*parts, strict=True)))
        names, specs = self._interface.output_names[name], instance.method(name).signature.outputs
        return [
            dict(zip(names, map(self._interface.to_triton, specs, each), strict=True))
            for each in results
        ]

    def close(self) -> None:
        if self._sequences:
            self._sequences.close()
