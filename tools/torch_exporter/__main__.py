from torch_exporter import numerics

numerics.pin()

from torch_exporter import cli  # noqa: E402 - torch reads those settings on import

cli.main()
