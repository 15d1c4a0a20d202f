"""The report's program, but it forks its workers, which saves importing torch in each of them.

That inflates peak memory, so the tests of memory use the real program.
"""

import importlib
import sys

from torch_report import cli, processes

if "--profile" in sys.argv:
    # The profilers import these, which takes seconds. The workers inherit them from here.
    for module in ("executorch.devtools.etdump.serialize", "torch._inductor.config"):
        importlib.import_module(module)
processes.START_METHOD = "fork"
sys.exit(cli.main(sys.argv[1:]))
