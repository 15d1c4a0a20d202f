"""Writes the config.pbtxt of an artifact's model, and that of its Hugging Face pipeline."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from torch_artifacts.manifest import Manifest
from torch_artifacts.tasks import generation
from torch_artifacts.tasks.description import Description
from torch_artifacts.triton.interface import Interface, Port
from torch_exporter.errors import ExportError

_PIPELINE_BATCH = 64  # A pipeline splits these items into the batches that its artifact takes.
TEXT = Port("STRING", (1,))


class Enum(str):
    """A value that is written without quotes."""


@dataclasses.dataclass(frozen=True)
class Limits:
    max_batch_size: int  # It is 0 if requests must not share a batch.
    max_sequences: int
    sequence_timeout: int  # In seconds.


def for_tensors(manifest: Manifest, interface: Interface, limits: Limits) -> dict[str, Any]:
    required = set.intersection(
        *map(interface.required_inputs, manifest.signature.methods.values())
    )
    config = _common(manifest, "tensors", limits.max_batch_size, limits)
    config["input"] = _entries(interface.inputs, optional=interface.inputs.keys() - required)
    config["output"] = _entries(interface.outputs)
    if interface.is_batched:
        config["dynamic_batching"] = {}
        # Triton would end a batch at the first request of another shape. The handler sorts them.
        for each in config["input"]:
            each["allow_ragged_batch"] = -1 in each["dims"]
    if manifest.signature.state:
        # An open sequence has its state in the old version, which must therefore stay loaded.
        config["version_policy"] = {"latest": {"num_versions": 2}}
        config["sequence_batching"] = {
            "max_sequence_idle_microseconds": limits.sequence_timeout * 10**6,
            "oldest": {"max_candidate_sequences": limits.max_sequences},
        }
    return config


def for_pipeline(manifest: Manifest, description: Description, limits: Limits) -> dict[str, Any]:
    if streams(description):
        if others := description.generation.keys() - generation.SETTINGS:
            raise ExportError(
                f"the model's generation config sets {min(others)}, which a stream from Triton "
                "cannot apply. Remove it from generation_config.json."
            )
        inputs = {"text_input": Port("STRING", (-1,)), "system": TEXT}
        outputs = {"text_output": TEXT, "output_ids": Port("INT64", (-1,)), "finish_reason": TEXT}
        return _common(manifest, "text_stream", 0, limits) | {
            "input": _entries(inputs, optional={"system"}),
            "output": _entries(outputs),
            "model_transaction_policy": {"decoupled": True},
        }
    names = {
        "question-answering": ["question", "context"],
        "text-classification": ["text", "text_pair"],
    }.get(description.task, [description.modality])
    outputs = {"result": TEXT}
    if description.task.endswith("feature-extraction"):
        (spec,) = manifest.signature.methods["forward"].outputs
        outputs = {"embeddings": Port("FP32", tuple(spec.shape_at({"batch": 1})[1:]))}
    return _common(manifest, "pipeline", _PIPELINE_BATCH, limits) | {
        "input": _entries(dict.fromkeys(names, TEXT), optional={"text_pair"}),
        "output": _entries(outputs),
        **({"dynamic_batching": {}} if limits.max_batch_size else {}),
    }


def streams(description: Description) -> bool:
    return bool(description.context) and description.modality == "text"


def _common(manifest: Manifest, handler: str, batch: int, limits: Limits) -> dict[str, Any]:
    settings = {"EXECUTION_ENV_PATH": "$$TRITON_MODEL_DIRECTORY/runtime", "handler": handler}
    settings |= {"max_sequences": str(limits.max_sequences)} if handler == "text_stream" else {}
    # One instance uses all cores. For a GPU, Triton makes one on each.
    kind = Enum("KIND_GPU" if manifest.target.device == "cuda" else "KIND_CPU")
    return {
        "backend": "python",
        "max_batch_size": batch,
        "instance_group": {"count": 1, "kind": kind},
        "parameters": [{"key": x, "value": {"string_value": y}} for x, y in settings.items()],
    }


def data_type(port: Port) -> Enum:
    return Enum(f"TYPE_{port.data_type}")


def _entries(ports: Mapping[str, Port], optional: Any = ()) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "data_type": data_type(port),
            "dims": port.dims,
            "optional": name in optional,
        }
        for name, port in ports.items()
    ]


def as_text(message: Mapping[str, Any]) -> str:
    """Returns protobuf's text format. A list is a repeated field, and a tuple holds numbers."""
    return "".join(f"{line}\n" for line in _lines(message))


def _lines(message: Mapping[str, Any]) -> Iterator[str]:
    for name, value in message.items():
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, dict):
                yield from (f"{name} {{", *(f"  {line}" for line in _lines(each)), "}")
            elif isinstance(each, Enum):
                yield f"{name}: {each}"
            elif each is not False:
                yield f"{name}: {json.dumps(each, ensure_ascii=False)}"
