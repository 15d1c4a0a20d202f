"""Helpers for the drills, which are manual checks that need real servers or an emulator.

The drills run on the host's Python, and install everything else into the cache.
"""

import collections
import contextlib
import getpass
import json
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from torch_provision import cache, conda, sdk, wheels
from torch_provision.host import LOCKS

CHECKOUT = LOCKS.parents[1]


def programs():
    return conda.environment(LOCKS / "conda/drills.lock", "the drills' programs") / "bin"


def python():
    return sdk.python() / "bin/python3"


def site_packages(lock, architecture="x86_64"):
    def fill(folder):
        wheels.install(lock, folder, python=python(), architecture=architecture)

    return cache.ensure(cache.location(f"{lock.stem}-{architecture}", lock), fill)


@contextlib.contextmanager
def scratch():
    """Yields a temporary folder inside the cache, so that the SDK is hard-linked, not copied."""
    with tempfile.TemporaryDirectory(dir=cache.root(), prefix="drill-") as folder:
        yield Path(folder)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def serving(command, port, **options):
    """Starts a server, waits until it listens on the port, and stops it afterwards."""
    server = subprocess.Popen(command, **options)
    try:
        while True:
            assert server.poll() is None, f"{command[0]} did not start"
            with socket.socket() as client:
                if not client.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.1)
        yield
    finally:
        server.terminate()
        server.wait()


def nginx(program, folder, port, directives):
    kinds = "client_body", "fastcgi", "proxy", "scgi", "uwsgi"
    (folder / "nginx.conf").write_text(f"""
        daemon off; user {getpass.getuser()}; pid nginx.pid;
        events {{ worker_connections 4096; }}
        http {{
            access_log off; client_max_body_size 0; keepalive_requests 1000000;
            {" ".join(f"{kind}_temp_path body;" for kind in kinds)}
            server {{ listen 127.0.0.1:{port}; {directives} }}
        }}
    """)
    return serving([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"], port)


class Checkout:
    """A copy of this checkout, with its own Bazel output base."""

    def __init__(self, folder):
        self.root, self._folder = folder / "checkout", folder
        listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
        for name in subprocess.check_output(listing, cwd=CHECKOUT, text=True).split("\0"):
            if (CHECKOUT / name).is_file():
                (self.root / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(CHECKOUT / name, self.root / name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.bazel("clean", "--expunge")

    def bazel(self, *arguments):
        command = ["tools/bazel", f"--output_base={self._folder / 'out'}", *arguments]
        subprocess.run(command, cwd=self.root, check=True)

    def count_actions(self, command, *arguments):
        """Runs Bazel, and returns the number of actions by runner, without internal ones."""
        events = self._folder / "events.json"
        self.bazel(command, f"--build_event_json_file={events}", *arguments)
        counts = collections.Counter()
        for event in map(json.loads, events.read_text().splitlines()):
            for each in (
                event.get("buildMetrics", {}).get("actionSummary", {}).get("runnerCount", ())
            ):
                counts[each["name"]] += each.get("count", 0)
        return {name: n for name, n in counts.items() if name not in ("internal", "total")}
