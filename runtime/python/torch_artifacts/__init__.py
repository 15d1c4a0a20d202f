"""Loads the artifacts that rules_torch_export builds, and checks calls against the manifest."""

from torch_artifacts.artifact import Artifact, Method, load
from torch_artifacts.errors import InputError, LoadError
from torch_artifacts.manifest import Manifest

__all__ = ["Artifact", "InputError", "LoadError", "Manifest", "Method", "load"]
