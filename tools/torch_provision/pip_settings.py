"""Turns pip's settings into the variables that uv and rattler read, since both ignore pip's."""

import ast
import functools
import os
import re
import sys

from torch_provision.host import run

_SECTIONS = ("global", "install", ":env:")  # A later one overrides an earlier one.


@functools.cache
def _settings() -> dict[str, str]:
    listing = run([sys.executable, "-m", "pip", "config", "list"], failure="pip does not run.")
    return {
        name: ast.literal_eval(value)
        for section in _SECTIONS
        for name, value in re.findall(rf"^{section}\.([\w-]+)=(.*)$", listing, re.MULTILINE)
    }


def index() -> dict[str, str]:
    if os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL"):
        return {}
    return {"UV_DEFAULT_INDEX": url} if (url := _settings().get("index-url")) else {}


def extra_indexes() -> dict[str, str]:
    """As pip does, uv then looks in every index. A lock's hashes make that safe."""
    urls = [
        *os.environ.get("UV_INDEX", "").split(),
        *_settings().get("extra-index-url", "").split(),
    ]
    return {"UV_INDEX": " ".join(urls), "UV_INDEX_STRATEGY": "unsafe-best-match"} if urls else {}


def proxy() -> dict[str, str]:
    if not (url := _settings().get("proxy")):
        return {}
    url = url if "://" in url else f"http://{url}"
    return dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"], url)
