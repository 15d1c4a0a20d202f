import sys

from torch_exporter import numerics

numerics.pin(hide_gpus="--on-gpu" not in sys.argv)

from torch_exporter import cli  # noqa: E402 - torch reads those settings on import

cli.main()
