"""`torch_artifacts.pipeline`. loading.py picks the pipeline for the artifact's task."""

import importlib.util
import os
from typing import Any

from torch_artifacts.artifact import Artifact
from torch_artifacts.errors import LoadError


def pipeline(artifact: str | os.PathLike[str] | Artifact, **load_options: Any) -> Any:
    """Returns a function that takes and returns what transformers' pipeline for the task does.

    Args:
        artifact: The artifact of a huggingface_model, or its path.
        **load_options: For `torch_artifacts.load`, such as `threads`.
    """
    if not all(map(importlib.util.find_spec, ["torch", "transformers", "PIL"])):
        raise LoadError(
            "pipeline needs torch, transformers and Pillow. Depend on @rules_torch_export//runtime/"
            "python:pipeline, or install torch-artifacts[pipeline]."
        )
    from torch_artifacts.tasks.pipelines.loading import pipeline_for

    if not isinstance(artifact, Artifact):
        artifact = Artifact.load(artifact, **load_options)
    elif load_options:
        raise LoadError(f"The artifact is loaded already, so pass {list(load_options)} to load.")
    return pipeline_for(artifact)
