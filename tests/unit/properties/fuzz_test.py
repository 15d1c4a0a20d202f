"""Seeded mutations of real files are read, or refused with our own error."""

import contextlib
import copy
import json
import os
import random
from pathlib import Path

import pytest

from torch_artifacts import LoadError, manifest
from torch_artifacts.testing.cases import CaseFile, CasesError
from torch_kernels.errors import KernelError
from torch_kernels.tuning.log import TuningLog

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "500"))
ODD = [None, True, "", "batch", [], {}, [[0]], 0, 1, -1, 1.5, 1e300, 2**32, 2**63, -(2**63), 2**64]
CASES = Path("tests/unit/hazards/hazards.cases.safetensors").read_bytes()


def changed(rng, content):
    """Returns a copy of JSON content, with one value deleted or replaced by an odd one."""
    holder = [copy.deepcopy(content)]
    places = [(holder, 0)]
    for parent, key in places:
        if isinstance(node := parent[key], dict | list):
            places += [(node, x) for x in (node if isinstance(node, dict) else range(len(node)))]
    parent, key = rng.choice(places)
    if parent is not holder and rng.random() < 0.3:
        del parent[key]
    else:
        parent[key] = rng.choice(ODD)
    return holder[0]


def damaged(rng, data):
    """Returns the bytes truncated, with one byte changed, or ending in deep nesting."""
    place = rng.randrange(len(data))
    return data[:place] + rng.choice([b"", rng.randbytes(1) + data[place + 1 :], b"[" * 5000])


def a_manifest(rng):
    content = json.loads(Path("tests/unit/hazards/tvm.manifest.json").read_bytes())
    del content["sha256"]
    content = changed(rng, content)
    with contextlib.suppress(TypeError, ValueError):
        content["sha256"] = manifest.digest(content)
    return json.dumps(content).encode()


def a_file_of_cases(rng):
    end = 8 + int.from_bytes(CASES[:8], "little")
    header = json.loads(CASES[8:end])
    if rng.random() < 0.8:
        ((key, text),) = header["__metadata__"].items()
        header["__metadata__"][key] = json.dumps(changed(rng, json.loads(text)))
    else:
        header = changed(rng, header)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + CASES[end:]


def a_tuning_log(rng):
    content = json.loads(Path("models/softmax_tvm.tuning.json").read_bytes())
    return json.dumps(changed(rng, content)).encode()


@pytest.mark.parametrize(
    ("make", "read", "refusal"),
    [
        (a_manifest, manifest.Manifest.read, LoadError),
        (a_file_of_cases, CaseFile.read, CasesError),
        (a_tuning_log, TuningLog.read, KernelError),
    ],
)
def test_only_our_own_error_comes_out(tmp_path, make, read, refusal):
    rng, refused = random.Random(0), 0
    for _ in range(ROUNDS):
        data = make(rng)
        (tmp_path / "file").write_bytes(damaged(rng, data) if rng.random() < 0.25 else data)
        try:
            read(tmp_path / "file")
        except refusal:
            refused += 1
    assert ROUNDS / 10 < refused < ROUNDS * 0.95
