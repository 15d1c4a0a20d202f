"""Starts Triton on the models beside this folder, and prints a request to try for each."""

import argparse
import json
import os
import re
import shlex
import socket
import sys
import time
from pathlib import Path

_ROOT = Path(os.path.abspath(__file__)).parents[1]  # In Bazel's runfiles, each file is a link.
_TRITON = _ROOT / "triton/pytriton/tritonserver"
_LONGEST_INLINE_REQUEST = 400


def main() -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--http-address", default="127.0.0.1")
    parser.add_argument("--http-port", type=int, default=8000)
    parser.add_argument("--model-repository", "--model-store", type=Path)
    given, _ = parser.parse_known_args()
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
    # Triton takes the last value of each flag, so the caller's own come after these.
    flags = [f"--{each}-address=127.0.0.1" for each in ("grpc", "http", "metrics")]
    flags += [f"--backend-directory={_TRITON / 'backends'}", "--disable-auto-complete-config"]
    flags += [] if given.model_repository else [f"--model-repository={_ROOT / 'models'}"]
    repository = (given.model_repository or _ROOT / "models").absolute()
    for folder in (_ROOT, repository.resolve()):
        if found := re.search(r"""[\s!"$&'()*;<>?\[\\`|]""", str(folder)):
            sys.exit(f"Triton passes {folder} to a shell, which fails on {found[0]!r}. Move it.")
    # Triton first starts its Python program outside any model's environment, to see that it runs.
    libraries = [str(_ROOT / "triton/lib"), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, libraries))
    server = os.getpid()
    if not os.fork():
        host = "127.0.0.1" if given.http_address == "0.0.0.0" else given.http_address
        _suggest(repository, host, given.http_port, server)
        return
    os.execv(_TRITON / "bin/tritonserver", ["tritonserver", *flags, *sys.argv[1:]])


def _suggest(repository: Path, host: str, port: int, server: int) -> None:
    """Prints the requests once the server listens, so that its own log does not bury them."""
    while os.getppid() == server:
        try:
            socket.create_connection((host, port)).close()
        except OSError:
            time.sleep(0.2)
            continue
        time.sleep(0.2)
        folders = sorted(each.parent for each in repository.glob("*/config.pbtxt"))
        commands = (_command(x, f"http://{host}:{port}/v2/models/{x.name}") for x in folders)
        print("\nThe server is ready. Try:", *map(shlex.join, commands), sep="\n  ", flush=True)
        return


def _command(model: Path, url: str) -> list[str]:
    file = model / "warmup/request.json"
    if not file.exists():
        if '"pipeline"' not in (model / "config.pbtxt").read_text():
            return ["curl", url]
        raw = ["-H", "Inference-Header-Content-Length: 0", "--data-binary", "@FILE", "-o", "-"]
        return ["curl", f"{url}/infer", *raw]
    request = json.loads(text := file.read_text())
    endpoint = (
        "infer" if "inputs" in request else "generate" + "_stream" * ("text_input" in request)
    )
    body = text if len(text) <= _LONGEST_INLINE_REQUEST else f"@{file}"
    return ["curl", f"{url}/{endpoint}", "-d", body]


if __name__ == "__main__":
    main()
