"""AOTInductor for CUDA, whose manifest counts operators as the CPU's does."""

from torch_report.backends.aoti import graph_share as graph_share
