"""Checks that a checkout at another path gets every action from a remote cache (nginx)."""

import shutil
import sys

from support import Checkout, free_port, nginx, scratch

STORE = "root blobs; log_not_found off; dav_methods PUT; create_full_put_path on;"

# The host's nginx is used, since conda-forge builds it without WebDAV.
program = shutil.which("nginx") or sys.exit("Put an nginx with WebDAV, such as Debian's, on PATH.")
targets, port = sys.argv[1:] or ["//models/..."], free_port()
flags = f"--remote_cache=http://127.0.0.1:{port}", "--remote_download_outputs=all"
with scratch() as folder, nginx(program, folder, port, STORE):
    with Checkout(folder / "first") as checkout:
        first = checkout.count_actions("build", *flags, *targets)
    with Checkout(folder / "at/another/path") as checkout:
        second = checkout.count_actions("build", *flags, *targets)
print(f"The first checkout: {first}\nThe second: {second}")
assert second == {"remote cache hit": sum(first.values())}
