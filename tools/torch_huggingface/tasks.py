"""The tasks, and which of them a model is for. transformers knows the classes of each task."""

import dataclasses
from typing import Any

import torch
import transformers

from torch_exporter.errors import ExportError
from torch_huggingface.repository import Repository


@dataclasses.dataclass(frozen=True)
class Task:
    name: str  # As on the Hub.
    modality: str
    auto_class_name: str
    outputs: tuple[str, ...] = ("logits",)
    generates: bool = False

    @property
    def auto_class(self) -> Any:
        return getattr(transformers, self.auto_class_name)

    @property
    def embeds(self) -> bool:
        return self.outputs == _EMBEDDINGS


_EMBEDDINGS = ("embeddings",)
_SPEECH = "automatic-speech-recognition"
# Where two rows fit a model, the first is taken.
_TASKS = [
    Task("text-classification", "text", "AutoModelForSequenceClassification"),
    Task("token-classification", "text", "AutoModelForTokenClassification"),
    Task(
        "question-answering",
        "text",
        "AutoModelForQuestionAnswering",
        ("start_logits", "end_logits"),
    ),
    Task("image-classification", "image", "AutoModelForImageClassification"),
    Task("object-detection", "image", "AutoModelForObjectDetection", ("logits", "pred_boxes")),
    Task(_SPEECH, "audio", "AutoModelForCTC"),
    Task(_SPEECH, "audio", "AutoModelForSpeechSeq2Seq", generates=True),
    *(
        Task(name, "text", "AutoModelForSeq2SeqLM", generates=True)
        for name in ("text2text-generation", "summarization", "translation")
    ),
    Task("text-generation", "text", "AutoModelForCausalLM", generates=True),
    # The first of these gives T5's encoder without its decoder.
    Task("feature-extraction", "text", "AutoModelForTextEncoding", _EMBEDDINGS),
    Task("feature-extraction", "text", "AutoModel", _EMBEDDINGS),
    Task("image-feature-extraction", "image", "AutoModel", _EMBEDDINGS),
]
_ALIASES = {"sentence-similarity": "feature-extraction", "text-ranking": "text-classification"}
_NAMES = ", ".join(sorted({*(each.name for each in _TASKS), *_ALIASES}))
_MAIN_INPUTS = {
    "text": ["input_ids"],
    "image": ["pixel_values"],
    "audio": ["input_values", "input_features"],
}


def choose(repository: Repository, name: str | None) -> Task:
    """Returns the task of that name, or else the one that the model was saved for."""
    config = repository.config
    possible = [task for task in _TASKS if _classes(task, config)]
    names = ", ".join(dict.fromkeys(task.name for task in possible))
    advice = f"Set `task` to one of {names}, or use" if names else "Use"
    advice += " torch_model to declare it with Python of your own."
    if name := _ALIASES.get(name or "", name) or _stated_task(repository):
        if not any(task.name == name for task in _TASKS):
            raise ExportError(
                f"`task` is '{name}', but huggingface_model knows {_NAMES}. Declare any other "
                "model with torch_model."
            )
        for task in (task for task in possible if task.name == name):
            return task
        raise ExportError(f"a model of type {config.model_type} cannot do {name}. {advice}")
    saved_as = config.architectures or []
    for task in possible:
        if any(each.__name__ in saved_as for each in _classes(task, config)):
            return task
    raise ExportError(
        f"the model was saved as {' and '.join(saved_as) or 'no class'}, whose task "
        f"huggingface_model does not know. {advice}"
    )


def _stated_task(repository: Repository) -> str | None:
    """Returns the task of a model from sentence-transformers or timm, or else None."""
    if any(each["type"].endswith(".Pooling") for each in repository.read_json("modules.json", [])):
        return "feature-extraction"
    if repository.config.model_type == "timm_wrapper" and not repository.config.architectures:
        has_head = repository.config.num_labels > 0
        return "image-classification" if has_head else "image-feature-extraction"
    return None


def _classes(task: Task, config: Any) -> list[Any]:
    """Returns the classes that do the task for this type of model."""
    if task.embeds and "vision_config" in config.sub_configs:
        return []  # A model such as CLIP takes a text and an image at once.
    found = task.auto_class._model_mapping.get(type(config), ())
    classes = found if isinstance(found, tuple | list) else [found]
    return [each for each in classes if each.main_input_name in _MAIN_INPUTS[task.modality]]


def without_weights(task: Task, config: Any) -> Any:
    """Returns the task's model on the meta device, to look at its structure."""
    with torch.device("meta"):
        return task.auto_class.from_config(config, trust_remote_code=False)
