"""Entry point of everything that runs on the host's Python: `provision.py COMMAND ARGUMENT...`."""

import importlib
import os
import platform
import sys

COMMANDS = {
    "bazel": "launcher",
    "cache": "housekeeping",
    "sdk": "sdk",
    "update_locks": "update_locks",
    "lint": "lint",
}


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036 - the host's Python may be older
        sys.exit("python3 is " + platform.python_version() + "; put 3.10 or later first on PATH.")
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        sys.exit("rules_torch_export builds on Linux x86-64 only, not on " + platform.platform())
    sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))
    from torch_provision.host import ProvisionError

    command = importlib.import_module("torch_provision." + COMMANDS[sys.argv[1]])
    try:
        command.main(sys.argv[2:])
    except ProvisionError as error:
        sys.exit("error: " + str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
