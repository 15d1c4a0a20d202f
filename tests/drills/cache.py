"""One checkout fills nginx as a remote cache. A second, at another path, must run no action."""

import getpass
import sys

from support import Checkout, free_port, programs, scratch, serving

CONFIGURATION = """
daemon off;
user {user};
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path body; fastcgi_temp_path body; uwsgi_temp_path body; scgi_temp_path body;
    server {{
        listen 127.0.0.1:{port};
        root blobs;
        log_not_found off;
        dav_methods PUT;
        create_full_put_path on;
        client_max_body_size 0;
    }}
}}
"""

targets, port = sys.argv[1:] or ["//models/..."], free_port()
flags = f"--remote_cache=http://127.0.0.1:{port}", "--remote_download_outputs=all"
with scratch() as folder:
    (folder / "nginx.conf").write_text(CONFIGURATION.format(port=port, user=getpass.getuser()))
    nginx = [programs() / "nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    with serving(nginx, port):
        with Checkout(folder / "first") as checkout:
            first = checkout.processes("build", *flags, *targets)
        with Checkout(folder / "at/another/path") as checkout:
            second = checkout.processes("build", *flags, *targets)
print(f"The first checkout: {first}\nThe second: {second}")
assert second == {"remote cache hit": sum(first.values())}
