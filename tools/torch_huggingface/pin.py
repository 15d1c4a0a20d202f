"""Prints the `huggingface_files` call that pins just the needed files of a model on the Hub."""

import argparse
import hashlib
import json
import re
import runpy
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

_FILE_NAMES = Path(__file__).with_name("file_names.bzl")
is_config_or_tokenizer = runpy.run_path(str(_FILE_NAMES))["is_config_or_tokenizer"]
# transformers takes the first of these that exists.
_CHECKPOINTS = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]
_BZL = "@rules_torch_export//rules:repositories.bzl"
_CALL = """\
huggingface_files = use_repo_rule({bzl}, "huggingface_files")

huggingface_files(
    name = {name},
    commit = {commit},
    files = {{
{files}
    }},
    repo = {repo},
)"""


def main() -> None:
    parser = argparse.ArgumentParser(prog="pin", description=__doc__)
    parser.add_argument("repo", help="such as sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--revision", help="a branch, tag or commit; by default main")
    parser.add_argument("--name", help="what BUILD files call it; by default the model's name")
    options = parser.parse_args()
    repo = options.repo.removeprefix("https://huggingface.co/").strip("/")
    try:
        print(call_for(repo, options.revision, options.name))
    except (errors.RepositoryNotFoundError, errors.GatedRepoError):
        sys.exit(
            f"error: {repo} does not exist, or you have no access to it. Check the name. For a "
            "private or gated model, accept its terms and run `hf auth login`."
        )
    except Exception as error:
        sys.exit(f"error: cannot pin {repo}: {error}")


def call_for(repo: str, revision: str | None, name: str | None) -> str:
    info: Any = huggingface_hub.model_info(repo, revision=revision, files_metadata=True)
    files = {each.rfilename: each for each in info.siblings}
    with tempfile.TemporaryDirectory() as cache:

        def download(path: str) -> Path:
            return Path(
                huggingface_hub.hf_hub_download(info.id, path, revision=info.sha, cache_dir=cache)
            )

        def sha256(path: str) -> str:
            if files[path].lfs:  # The Hub knows the hashes of large files.
                return str(files[path].lfs.sha256)
            with download(path).open("rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()

        needed = needed_files(files, lambda path: json.loads(download(path).read_bytes()))
        lines = [f"        {_quoted(path)}: {_quoted(sha256(path))}," for path in needed]
    name = name or re.sub(r"[^a-z0-9]+", "_", info.id.rpartition("/")[2].lower())
    name = name if name[0].isalpha() else f"model_{name}"
    fields = {"bzl": _BZL, "name": name, "commit": info.sha, "repo": info.id}
    return _CALL.format(files="\n".join(lines), **{x: _quoted(y) for x, y in fields.items()})


def needed_files(paths: Collection[str], read_json: Callable[[str], Any]) -> list[str]:
    """Returns the configs, the tokenizer and one checkpoint, from all of a repository's paths."""
    checkpoint = next((each for each in _CHECKPOINTS if each in paths), None)
    if "config.json" not in paths or not checkpoint:
        raise ValueError("it needs config.json, and a checkpoint in a format of transformers")
    needed = {checkpoint, *filter(is_config_or_tokenizer, paths)}
    if checkpoint.endswith(".json"):
        needed |= set(read_json(checkpoint)["weight_map"].values())
    # sentence-transformers keeps each module after the first in a folder.
    for module in read_json("modules.json") if "modules.json" in paths else ():
        for names in ["config.json"], _CHECKPOINTS:
            needed.update([x for name in names if (x := f"{module['path']}/{name}") in paths][:1])
    return sorted(needed)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


if __name__ == "__main__":
    main()
