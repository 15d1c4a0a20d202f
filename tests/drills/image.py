"""Assembles container images from a bundle's layers with crane, and runs them with bubblewrap."""

import json
import re
import shutil
import subprocess
import tarfile
import urllib.request
from pathlib import Path

from support import CHECKOUT, free_port, programs, scratch, serving

PACKAGE = "tests/unit/triton"
# All that docs/how-to/deploy.md asks of a base image. It has no Python.
PROGRAMS = ["bash", "dirname", "env", "readlink", "sh"]
LIBRARIES = r"lib(dl|gcc_s|m|pthread|resolv|rt|stdc\+\+|util|z)\.so\.\d"


def write_base_layer(path):
    files = {f"/bin/{name}": shutil.which(name) for name in PROGRAMS}
    linked = subprocess.check_output(["ldd", *files.values()], text=True)
    known = subprocess.check_output(["/sbin/ldconfig", "-p"], text=True)
    libraries = re.findall(r"(/\S+) \(0x", linked)
    libraries += [x for _, x in re.findall(rf"\t{LIBRARIES} .*x86-64.* => (\S+)", known)]
    with tarfile.open(path, "w", dereference=True) as layer:
        for name, source in (files | {x: x for x in libraries}).items():
            layer.add(source, name.lstrip("/"))


def sandbox_for(bundle, folder):
    """Returns the start of a command that runs in the image's root, and sees no other file."""
    (root := folder / bundle).mkdir()
    tars = [f"bazel-bin/{PACKAGE}/{bundle}.{x}.tar" for x in ("runtime", "code", "weights")]
    layers = [f"--new_layer={each}" for each in (folder / "base.tar", *tars)]
    crane, image = programs() / "crane", folder / f"{bundle}.tar"
    append = [crane, "append", "--oci-empty-base", *layers, "--new_tag=drill", f"--output={image}"]
    subprocess.run(append, cwd=CHECKOUT, check=True)
    with image.open("rb") as stream:
        subprocess.run([crane, "export", "-", folder / "root.tar"], stdin=stream, check=True)
    subprocess.run(["tar", "-xf", folder / "root.tar", "-C", root], check=True)
    for name in "dev", "proc", "tmp":
        Path(root, name).mkdir()
    mounts = ["--ro-bind", root, "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"]
    isolation = ["--unshare-pid", "--die-with-parent", "--clearenv", "--setenv", "PATH", "/bin"]
    return [programs() / "bwrap", *mounts, *isolation]


targets = [f"//{PACKAGE}:{name}" for name in ("layers_1", "service_layers")]
subprocess.run(["tools/bazel", "build", *targets], cwd=CHECKOUT, check=True)
with scratch() as folder:
    write_base_layer(folder / "base.tar")
    service = [*sandbox_for("service_layers", folder), "/opt/service_layers/bin/service"]
    assert subprocess.check_output(service) == b"(2, 6)\n"

    port = free_port()
    flags = [f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"]
    with serving([*sandbox_for("layers_1", folder), "/opt/models/bin/serve", *flags], port):
        request = (folder / "layers_1/opt/models/models/lookup/warmup/request.json").read_bytes()
        url = f"http://127.0.0.1:{port}/v2/models/lookup/infer"
        with urllib.request.urlopen(url, request) as response:
            assert json.load(response)["outputs"]
    print("Both images work.")
