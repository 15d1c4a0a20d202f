"""Downloads from local mirrors, proxies and registries, some of which fail."""

import base64
import contextlib
import hashlib
import http.server
import io
import json
import platform
import random
import re
import tarfile
import threading
import uuid
import zipfile

import pytest
from workspaces import CHECKOUT, Workspace, run


@contextlib.contextmanager
def serving(answer, cuts_first=""):
    """Yields the address of a server, and the paths that it is asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if (content := answer(self.path)) is None:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            is_cut = cuts_first and self.path.endswith(cuts_first) and asked.count(self.path) == 1
            self.wfile.write(content[: len(content) // 2] if is_cut else content)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def tar_of(files, mode):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, content in files.items():
            (entry := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def install(folder, call, **options):
    """Runs an installer with a download cache of its own, and returns what it prints."""
    program = f"""
import os, pathlib, sys
sys.path.insert(0, {str(CHECKOUT / "tools")!r})
from torch_provision import bootstrap, cache, conda, wheels
installers = bootstrap.installers()
bootstrap.installers, cache.root = lambda: installers, lambda: pathlib.Path("cache").absolute()
lock, out = pathlib.Path("test.lock"), pathlib.Path("out").absolute()
{call}
os._exit(0)  # The threads of rattler can crash an interpreter that ends at once."""
    return run("python3", "-B", "-c", program, cwd=folder, **options)


def install_wheel(folder, **options):
    return install(folder, "wheels.install(lock, out, python=sys.executable)", **options)


@pytest.fixture
def index(tmp_path):
    """Writes a lock of one wheel, and returns the pages of an index that has it."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as wheel:
        wheel.writestr("demo.bin", random.randbytes(2**21))
        wheel.writestr("demo-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1")
        wheel.writestr("demo-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("demo-1.dist-info/RECORD", "demo.bin,,")
    content, name = buffer.getvalue(), "demo-1-py3-none-any.whl"
    digest = hashlib.sha256(content).hexdigest()
    (tmp_path / "test.lock").write_text(f"demo==1 --hash=sha256:{digest}\n")
    return {"/demo/": f'<a href="{name}">{name}</a>'.encode(), f"/demo/{name}": content}


def test_a_wheel_shows_progress_and_is_fetched_again_if_cut_off(tmp_path, index):
    with serving(index.get, cuts_first=".whl") as (url, _):
        assert "Downloading demo" in install_wheel(tmp_path, PIP_INDEX_URL=url)
    assert (tmp_path / "out/demo.bin").stat().st_size == 2**21


def test_pips_extra_index_is_searched(tmp_path, index):
    with serving({}.get) as (empty, _), serving(index.get) as (url, _):
        (tmp_path / "pip.conf").write_text(f"[global]\nextra-index-url =\n  {empty}/a\n  {url}")
        install_wheel(tmp_path, PIP_INDEX_URL=empty, PIP_CONFIG_FILE="pip.conf")
    assert (tmp_path / "out/demo.bin").exists()


def test_pips_proxy_is_used(tmp_path, index):
    with (
        serving({}.get) as (mirror, _),
        serving(lambda url: index.get(url.removeprefix(mirror))) as (proxy, _),
    ):
        install_wheel(tmp_path, PIP_INDEX_URL=mirror, PIP_PROXY=proxy, NO_PROXY="", no_proxy="")
    assert (tmp_path / "out/demo.bin").exists()


def test_a_mirror_that_fails_is_named_with_its_variable(tmp_path, index):
    with serving({"/demo/": index["/demo/"]}.get) as (url, _):
        said = install_wheel(tmp_path, PIP_INDEX_URL=url, succeeds=False)
        assert url in said and "set PIP_INDEX_URL" in said
        (tmp_path / "test.lock").write_text(f"noarch/demo-1-0.tar.bz2 {'0' * 64}\n")
        call = "conda.install(lock, out, prefix=out)"
        said = install(tmp_path, call, CONDA_CHANNEL_ALIAS=url, succeeds=False)
        assert url in said and "set CONDA_CHANNEL_ALIAS" in said


def test_a_conda_package_is_fetched_again_if_cut_off(tmp_path):
    about = {"name": "demo", "version": "1", "build": "0", "build_number": 0, "subdir": "noarch"}
    files = {"info/index.json": json.dumps(about).encode(), "info/files": b"demo.bin\n"}
    content = tar_of(files | {"demo.bin": random.randbytes(2**21)}, "w:bz2")
    line = f"noarch/demo-1-0.tar.bz2 {hashlib.sha256(content).hexdigest()}\n"
    (tmp_path / "test.lock").write_text(line)
    with serving(lambda _: content, cuts_first=".bz2") as (url, _):
        install(tmp_path, "conda.install(lock, out, prefix=out)", CONDA_CHANNEL_ALIAS=url)
    assert (tmp_path / "out/demo.bin").stat().st_size == 2**21


@pytest.mark.skipif(platform.freedesktop_os_release()["ID"] != "debian", reason="it is for Debian")
def test_a_registry_that_can_be_reached_gives_each_module_at_its_version(tmp_path, monkeypatch):
    def registry(path):
        """Has every version of every module. Each holds one file, named after that version."""
        if not (found := re.search(r"/modules/(\w+)/([^/]+)/(.*)", path)):
            return None
        name, version, file = found.groups()
        archive = tar_of({"BUILD": f'exports_files(["v{version}"])'.encode()}, "w")
        integrity = "sha256-" + base64.b64encode(hashlib.sha256(archive).digest()).decode()
        source = {"url": f"{url}{path}.tar", "integrity": integrity}
        module = f'module(name = "{name}", version = "{version}")'
        return {"MODULE.bazel": module.encode(), "source.json": json.dumps(source).encode()}.get(
            file, archive
        )

    monkeypatch.delenv("TORCH_EXPORT_MODULES", raising=False)
    (root := tmp_path / "workspace").mkdir()
    modules = {"rules_python": "9.1", "rules_go": "0.5"}
    lines = (f'bazel_dep(name = "{name}", version = "{x}")\n' for name, x in modules.items())
    (root / "MODULE.bazel").write_text("".join(lines))
    workspace = Workspace(root, tmp_path / "out")
    with serving(registry) as (url, _):
        (root / ".bazelrc").write_text(
            f"common --noenable_workspace --registry={url}/{uuid.uuid4()}"
        )
        try:
            said = workspace.bazel("query", "@rules_python//:* + @rules_go//:*")
        finally:
            workspace.bazel("clean", "--expunge")
    assert "@rules_python//:v9.1" in said and "@rules_go//:v0.5" in said
