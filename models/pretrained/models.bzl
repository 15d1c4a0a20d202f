"""The examples of huggingface_model, one or more for each task, each with its repository in MODULE.bazel."""

MODELS = {
    "detr": Label("@detr"),
    "dinov2": Label("@dinov2"),
    "distilgpt2": Label("@distilgpt2"),
    "flan": Label("@flan_t5"),
    "minilm": Label("@minilm"),
    "ner": Label("@ner"),
    "reranker": Label("@reranker"),
    "sentiment": Label("@sentiment"),
    "smollm2": Label("@smollm2"),
    "squad": Label("@squad"),
    "timm": Label("@resnet18"),
    "wav2vec2": Label("@wav2vec2"),
    "whisper": Label("@whisper"),
}
