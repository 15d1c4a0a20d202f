"""Says whether torch is installed. TVM and ExecuTorch artifacts run on the CPU without it."""

from importlib.util import find_spec

HAS_TORCH = find_spec("torch") is not None
