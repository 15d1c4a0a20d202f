"""Loads the artifacts that rules_torch_export builds, and checks calls against the manifest."""

from torch_artifacts.artifact import Artifact, load
from torch_artifacts.errors import InputError, LoadError
from torch_artifacts.manifest import Manifest
from torch_artifacts.method import Method

__all__ = ["Artifact", "InputError", "LoadError", "Manifest", "Method", "load"]
