"""Loads the artifacts that rules_torch_export builds, and checks calls against the manifest.

`load` (artifact.py) reads the manifest, checks the files and hardware (preflight.py), and has a
loader in backends/ open the artifact. A call (method.py) flattens its arguments into tensors,
checks them against the signature (arguments.py), runs the back end, and rebuilds the result's
pytree.

torch is optional (optional_torch.py). arrays.py handles NumPy's arrays, and tensors.py and
tensor_method.py handle torch's tensors. tasks/ has `pipeline` and `generate`.
"""

from torch_artifacts.artifact import Artifact, load
from torch_artifacts.errors import InputError, LoadError
from torch_artifacts.manifest import Manifest
from torch_artifacts.method import Method
from torch_artifacts.tasks.pipelines import pipeline

__all__ = ["Artifact", "InputError", "LoadError", "Manifest", "Method", "load", "pipeline"]
