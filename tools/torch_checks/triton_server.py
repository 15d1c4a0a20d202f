"""Starts a repository's `.serve` program, and calls its models through tritonclient."""

import contextlib
import itertools
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tritonclient.grpc
import tritonclient.http

from torch_artifacts.axes import ABSENT
from torch_artifacts.signature import MethodSignature, Signature
from torch_artifacts.triton.interface import Interface

PROTOCOLS = {"http": tritonclient.http, "grpc": tritonclient.grpc}
_TIMEOUT = 3600  # In seconds. Bazel limits the whole test.


@contextlib.contextmanager
def running(program: str, *flags: str, **options: Any) -> Iterator[dict[str, str]]:
    """Yields the server's address for each protocol, once it has loaded its models."""
    with socket.socket() as first, socket.socket() as second:
        first.bind(("127.0.0.1", 0))
        second.bind(("127.0.0.1", 0))
        ports = {"http": first.getsockname()[1], "grpc": second.getsockname()[1]}
    own = [f"--{protocol}-port={port}" for protocol, port in ports.items()]
    own += ["--allow-metrics=false", "--exit-timeout-secs=2"]
    with subprocess.Popen([program, *own, *flags], **options) as server:
        try:
            while not _is_listening(ports["http"]):
                if server.poll() is not None:
                    raise RuntimeError("Triton did not start. Its log says why.")
                time.sleep(0.1)
            yield {protocol: f"127.0.0.1:{port}" for protocol, port in ports.items()}
        finally:
            server.terminate()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Client:
    """Calls one model's methods on flat arrays. For a model with state, it is one sequence."""

    _sequences = itertools.count(1)

    def __init__(
        self, addresses: Mapping[str, str], protocol: str, model: str, signature: Signature
    ) -> None:
        self._api, self._model = PROTOCOLS[protocol], model
        timeout = {"network_timeout": _TIMEOUT} if protocol == "http" else {}
        self._client = self._api.InferenceServerClient(addresses[protocol], **timeout)
        config = self._client.get_model_config(model)
        batch = config["max_batch_size"] if protocol == "http" else config.config.max_batch_size
        self._interface = Interface(signature, batch > 0)
        self._sequence, self._is_new = next(self._sequences) if signature.state else 0, True

    def __call__(
        self, method: MethodSignature, inputs: Sequence[Any], *, is_last: bool = False
    ) -> list[Any]:
        interface, given = self._interface, []
        names = interface.input_names[method.name]
        for name, spec, array in zip(names, method.inputs, inputs, strict=True):
            if not (spec.optional and array.shape == ABSENT):
                array = interface.to_triton(spec, array)
                given.append(
                    self._api.InferInput(name, array.shape, interface.inputs[name].data_type)
                )
                given[-1].set_data_from_numpy(array)
        options = {
            "sequence_id": self._sequence,
            "sequence_start": self._is_new,
            "sequence_end": is_last,
        }
        self._is_new = False
        result = self._client.infer(
            self._model,
            given,
            parameters={"method": method.name},
            **options if self._sequence else {},
        )
        outputs = zip(interface.output_names[method.name], method.outputs, strict=True)
        return [interface.from_triton(spec, result.as_numpy(name)) for name, spec in outputs]
