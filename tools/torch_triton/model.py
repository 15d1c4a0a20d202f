"""What Triton loads. The code and its packages are in this model's folder `runtime`."""

import pathlib
import site
import sys

_RUNTIME = pathlib.Path(__file__).parents[1] / "runtime"
_VERSION = next(_RUNTIME.glob("python/lib/python3.*/os.py")).parent.name.removeprefix("python")
if not sys.version.startswith(f"{_VERSION}."):
    raise ImportError(
        f"This model's packages are for Python {_VERSION}, but this Triton's Python backend was "
        f"built for {sys.version.split()[0]}. Set `python_version` of `torch_export.sdk` to match, "
        "or use the Triton that artifact_bundle ships."
    )
sys.dont_write_bytecode = True  # A server that polls its repository would see a changed model.
site.addsitedir(str(_RUNTIME))

from torch_artifacts.triton.model import TritonPythonModel  # noqa: E402

__all__ = ["TritonPythonModel"]
