"""Loads the artifacts that rules_torch_export builds, and checks calls against the manifest.

`load` (artifact.py) reads the manifest, checks the files and hardware (preflight.py), and has a
loader in backends/ open the artifact. A call (method.py) flattens its arguments into tensors,
checks them against the signature (arguments.py), runs the back end, and rebuilds the result's
pytree.
"""

from torch_artifacts.artifact import Artifact, load
from torch_artifacts.errors import InputError, LoadError
from torch_artifacts.manifest import Manifest
from torch_artifacts.method import Method

__all__ = ["Artifact", "InputError", "LoadError", "Manifest", "Method", "load"]
