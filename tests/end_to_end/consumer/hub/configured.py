import json
from pathlib import Path

import torch
from python.runfiles import runfiles


def make_model(path):
    by_mapping = runfiles.Create().Rlocation("net/config.json")
    assert Path(by_mapping).read_text() == Path(path).read_text()
    return torch.nn.Linear(2, json.loads(Path(path).read_text())["width"])


def get_inputs():
    return torch.randn(2)
