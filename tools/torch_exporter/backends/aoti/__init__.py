"""AOTInductor: a `.pt2` with a library for each method, and one blob of weights for them all."""

from torch_exporter.backends.aoti.compiling import compile
from torch_exporter.backends.aoti.linking import link

__all__ = ["compile", "link"]
