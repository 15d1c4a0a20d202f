"""Reads and writes the asset that says what a huggingface_model's artifact is for."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from torch_artifacts import limits
from torch_artifacts.errors import InputError, LoadError

ASSET = "huggingface_task.json"
FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Description:
    """See docs/reference/formats.md."""

    task: str
    modality: str  # What it takes: "text", "image" or "audio".
    context: int | None = None  # How many tokens the KV cache holds.
    generation: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    embedding: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def write(self, path: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        path.write_text(json.dumps(content, indent=2) + "\n")

    @classmethod
    def of(cls, assets: Mapping[str, bytes]) -> Self:
        if ASSET not in assets:
            raise InputError(
                "this artifact is not from a huggingface_model, so it has no task. Call its methods"
            )
        content = limits.parse_json(assets[ASSET])
        if (version := content.pop("format_version")) != FORMAT_VERSION:
            raise LoadError(f"{ASSET} has format version {version}. Upgrade the runtime.")
        return cls(**content)
