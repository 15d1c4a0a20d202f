"""Starts the report: `python -m torch_report SETTINGS_FILE ARGUMENT...`."""

import sys

from torch_report import cli

sys.exit(cli.main(sys.argv[1:]))
