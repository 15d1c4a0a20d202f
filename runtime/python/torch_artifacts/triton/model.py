"""The class that Triton's Python backend loads for each model of a triton_repository."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch_artifacts.artifact import Artifact
from torch_artifacts.errors import LoadError
from torch_artifacts.manifest import SUFFIX
from torch_artifacts.triton.interface import Interface, Port
from torch_artifacts.triton.tensor_handler import TensorHandler


class TritonPythonModel:
    def initialize(self, arguments: Mapping[str, str]) -> None:
        config = json.loads(arguments["model_config"])
        settings = {name: each["string_value"] for name, each in config["parameters"].items()}
        folder = Path(arguments["model_repository"], arguments["model_version"], "artifact")
        manifests = list(folder.glob(f"*{SUFFIX}"))
        if len(manifests) != 1:
            raise LoadError(f"{folder} must hold one artifact, but has {len(manifests)} manifests.")
        is_on_gpu = arguments["model_instance_kind"] == "GPU"
        device = f"cuda:{arguments['model_instance_device_id']}" if is_on_gpu else None
        artifact = Artifact.load(manifests[0], device=device)
        self._handler: Any
        # These two import transformers, which only such a model's runtime has.
        if settings["handler"] == "pipeline":
            from torch_artifacts.triton.pipeline_handler import PipelineHandler

            self._handler = PipelineHandler(artifact)
        elif settings["handler"] == "text_stream":
            from torch_artifacts.triton.text_stream import TextStreams

            self._handler = TextStreams(artifact, int(settings["max_sequences"]))
        else:
            interface = Interface(artifact.manifest.signature, config["max_batch_size"] > 0)
            has_state = bool(artifact.manifest.signature.state)
            configured = _ports(config["input"]), _ports(config["output"])
            if (*configured, "sequence_batching" in config) != (
                interface.inputs,
                interface.outputs,
                has_state,
            ):
                raise LoadError(
                    f"{manifests[0]} has other tensors or state than config.pbtxt says. Deploy it "
                    "as a new model, with its own config."
                )
            idle = config.get("sequence_batching", {}).get("max_sequence_idle_microseconds", 0)
            self._handler = TensorHandler(artifact, interface, int(idle) / 1e6)

    def execute(self, batch: Sequence[Any]) -> Any:
        return self._handler.execute(batch)

    def finalize(self) -> None:
        if hasattr(self, "_handler"):
            self._handler.close()


def _ports(entries: Sequence[Mapping[str, Any]]) -> dict[str, Port]:
    return {
        each["name"]: Port(each["data_type"].removeprefix("TYPE_"), tuple(map(int, each["dims"])))
        for each in entries
    }
