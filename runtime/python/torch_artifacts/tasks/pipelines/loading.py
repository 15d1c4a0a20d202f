"""Makes the pipeline for an artifact's task, from the files that travel with the artifact."""

import tempfile
from pathlib import Path
from typing import Any

from torch_artifacts.artifact import Artifact
from torch_artifacts.tasks import calls
from torch_artifacts.tasks.description import Description
from torch_artifacts.tasks.pipelines import adapted, processors
from torch_artifacts.tasks.pipelines.embeddings import Embeddings
from torch_artifacts.tasks.pipelines.forward_model import ForwardModel
from torch_artifacts.tasks.pipelines.generating_model import generating_model
from torch_artifacts.tasks.pipelines.question_answering import QuestionAnswering
from torch_artifacts.tasks.pipelines.text_to_text import TextToText

_PIPELINES: dict[str, Any] = {
    "automatic-speech-recognition": adapted.SpeechRecognition,
    "image-classification": adapted.ImageClassification,
    "object-detection": adapted.ObjectDetection,
    "summarization": TextToText,
    "text-classification": adapted.TextClassification,
    "text-generation": adapted.TextGeneration,
    "text2text-generation": TextToText,
    "token-classification": adapted.TokenClassification,
    "translation": TextToText,
}
_KEYWORDS = {"text": "tokenizer", "image": "image_processor", "audio": "feature_extractor"}


def pipeline_for(artifact: Artifact) -> Any:
    description = Description.of(artifact.assets)
    task, modality = description.task, description.modality
    # transformers reads from a folder. This one holds just the files that loading has verified.
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for asset, content in artifact.assets.items():
            (folder / asset).write_bytes(content)
        config = processors.config(folder)
        needed = [modality, "text"] if modality == "audio" else [modality]
        parts = {_KEYWORDS[each]: processors.processor(folder, each) for each in needed}
        if description.context:
            model = generating_model(artifact, description, config)
            model.generation_config = processors.generation_config(folder)
            model.generation_config.update(use_cache=False, cache_implementation=None)
        else:
            model = ForwardModel(artifact, config, description)
    if modality == "text":
        # This is the length to which `truncation=True` cuts.
        readers = {"encode", "forward"} & artifact.manifest.signature.methods.keys()
        most = calls.axis_range(artifact, min(readers), 1).max if readers else description.context
        parts["tokenizer"].model_max_length = most
        parts["tokenizer"].truncation_side = "right" if readers else "left"
    if task.endswith("feature-extraction"):
        return Embeddings(model, parts[_KEYWORDS[modality]], description.embedding)
    if task == "question-answering":
        return QuestionAnswering(model, parts["tokenizer"])
    return _PIPELINES[task](model=model, task=task, device="cpu", **parts)
