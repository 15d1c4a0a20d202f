"""Loads a model's configs and its tokenizer, image processor or feature extractor from a folder.

The build uses these too, so that it sees the inputs that a pipeline will make.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import transformers

# A repository's own Python is never run, and the network is never asked.
LOCAL: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
_CLASSES = {"text": "AutoTokenizer", "image": "AutoImageProcessor", "audio": "AutoFeatureExtractor"}


def config(folder: Path) -> Any:
    loaded = transformers.AutoConfig.from_pretrained(folder, **LOCAL)
    # timm saves this twice, and transformers would then pass it twice.
    (getattr(loaded, "model_args", None) or {}).pop("num_classes", None)
    return loaded


def padding_token(model_config: Any, task: str, input_names: Collection[str]) -> int | None:
    """Returns a token that may follow a text without changing the answer, if there is one."""
    pad_token_id: int | None = getattr(model_config, "pad_token_id", None)
    if "attention_mask" not in input_names:
        return None
    if task != "text-classification":
        return pad_token_id or 0
    # A decoder classifies by the last token that is not padding, and XLNet by the very last.
    return None if getattr(model_config, "summary_type", None) == "last" else pad_token_id


def processor(folder: Path, modality: str) -> Any:
    """Returns what turns text, an image or audio into tensors."""
    return getattr(transformers, _CLASSES[modality]).from_pretrained(str(folder), **LOCAL)


def generation_config(folder: Path) -> Any:
    if (folder / "generation_config.json").exists():
        return transformers.GenerationConfig.from_pretrained(folder)
    # Older models keep these settings in config.json.
    return transformers.GenerationConfig.from_pretrained(
        folder, "config.json", _from_model_config=True
    )
