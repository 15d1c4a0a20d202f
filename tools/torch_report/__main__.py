import sys

from torch_report import cli

sys.exit(cli.main(sys.argv[1:]))
