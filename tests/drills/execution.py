"""Builds and tests on buildbox-casd, a Remote Execution API server, with no local fallback.

Its actions see their declared inputs, and a base system of glibc, a shell and a few utilities.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from support import Checkout, free_port, nginx, programs, python, scratch, serving, site_packages

from torch_provision.host import LOCKS

TARGETS = [
    "//models:linear_aoti_py_test",
    "//models:linear_et_py_test",
    "//models:linear_package_py_test",
    "//models:linear_tvm_py_test",
    "//models:linear_tvm_cc_test",
]
# Exporters need only `sh`. Bazel's own scripts around tests need the others.
UTILITIES = """sh bash basename cat chmod cp cut date dirname env file find grep ln ls mkdir mv
    perl pgrep ps readlink rm sed sleep sort stat tee touch tr uname wc zip"""
GLIBC = "libc.so.6 libdl.so.2 libm.so.6 libpthread.so.0 librt.so.1 libutil.so.1"


def make_base_system(base):
    found = [
        path for name in UTILITIES.split() if (path := shutil.which(name, path="/usr/bin:/bin"))
    ]
    listing = subprocess.run(["ldd", *found], capture_output=True, text=True).stdout
    libraries = set(map(Path, re.findall(r"(/\S+) \(0x", listing)))
    (libc,) = [each for each in libraries if each.name == "libc.so.6"]
    copies = {Path("/bin", Path(each).name): each for each in found}
    copies |= {each: each for each in (*libraries, *map(libc.with_name, GLIBC.split()))}
    for place, source in copies.items():
        (base / place.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
        shutil.copy(source, base / place.relative_to("/"))
    shutil.copytree(base / "bin", base / "usr/bin", dirs_exist_ok=True)


def write_bwrap(path, base):
    """Writes a bwrap wrapper that mounts an action's inputs beside the base system, not as /."""
    mounts = [word for each in base.iterdir() for word in ("--ro-bind", str(each), f"/{each.name}")]
    path.write_text(f"""#!{python()} -IS
import os, sys
words = sys.argv[1:]
for place, word in enumerate(words):
    if word == "--bind" and words[place + 2] == "/":
        words[place + 2 : place + 3] = ["/work", *{mounts!r}]
        words[words.index("--chdir") + 1] = "/work"
        break
os.execv({str(programs() / "bwrap")!r}, ["bwrap", *words])
""")
    path.chmod(0o755)


libraries = site_packages(LOCKS / "drills.lock")
inner, announcing, outer = free_port(), free_port(), free_port()
routes = f"""
    http2 on; grpc_read_timeout 1h; grpc_send_timeout 1h; client_body_timeout 1h;
    location / {{ grpc_pass 127.0.0.1:{inner}; }}
    location ~ /GetCapabilities$ {{ grpc_pass 127.0.0.1:{announcing}; }}
"""
buildbox = libraries / "buildstream/subprojects/buildbox"
with scratch() as folder:
    make_base_system(folder / "base")
    write_bwrap(folder / "bwrap", folder / "base")
    (folder / "store").mkdir()
    server = [buildbox / "buildbox-casd", f"--bind=127.0.0.1:{inner}", "--jobs=2"]
    server += [f"--buildbox-run={buildbox / 'buildbox-run'}", folder / "store"]
    adapter = [python(), Path(__file__).with_name("capabilities.py"), str(inner), str(announcing)]
    with (
        serving(server, inner, env=os.environ | {"PATH": f"{folder}:{buildbox}:{os.defpath}"}),
        serving(adapter, announcing, env={"PYTHONPATH": str(libraries)}),
        nginx(programs() / "nginx", folder, outer, routes),
        Checkout(folder) as checkout,
    ):
        flags = [f"--remote_executor=grpc://127.0.0.1:{outer}", "--remote_timeout=3600"]
        flags += ["--spawn_strategy=remote", "--jobs=2", "--remote_max_connections=1"]
        counts = checkout.count_actions("test", *flags, *(sys.argv[1:] or TARGETS))
print(counts)
assert counts.keys() == {"remote"}
