"""What Triton loads. The code and its packages are in this model's folder `runtime`."""

import pathlib
import site
import sys

if sys.version_info[:2] != (3, 11):
    raise ImportError(
        "This model's packages are for Python 3.11, but this Triton's Python backend was built for "
        f"{sys.version.split()[0]}. Give the model a triton_python_backend_stub for 3.11, or use "
        "the Triton that artifact_bundle ships."
    )
sys.dont_write_bytecode = True  # A server that polls its repository would see a changed model.
site.addsitedir(str(pathlib.Path(__file__).parents[1] / "runtime"))

from torch_artifacts.triton.model import TritonPythonModel  # noqa: E402

__all__ = ["TritonPythonModel"]
