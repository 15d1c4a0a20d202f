"""Does in the test's own process what huggingface_model and an artifact rule do."""

import json
import os
from pathlib import Path

from scratch_artifacts import Built, compiler
from tiny_models import SAMPLES

from torch_artifacts.tasks.description import ASSET
from torch_exporter.capture.capture import capture
from torch_exporter.model.spec import ModelSpec
from torch_exporter.model.user_model import UserModel
from torch_huggingface.describe import describe
from torch_huggingface.pin import is_config_or_tokenizer

_FILES = {
    "aoti": ["m.pt2"],
    "executorch": ["m.pte"],
    "package": ["m.pt"],
    "tvm": ["m.so", "m.weights.safetensors"],
}


def load(saved, task=None, dims=None, samples=(), kv_cache_dtype="float32"):
    """Returns the model in the folder `saved`, and its description."""
    root = Path("/")
    fields, description = describe(
        root, str(saved), task, dims or {}, list(map(str, samples)), kv_cache_dtype
    )
    fields |= {"main": str(SAMPLES.with_name("factory.py")), "factory": "make_model"}
    fields |= {"module": "torch_huggingface.factory", "factory_loads_weights": True}
    (spec := saved.parent / "spec.json").write_text(json.dumps(fields))
    os.environ["RUNFILES_DIR"] = str(root)
    return UserModel(ModelSpec.read(spec), root), description


def build(saved, folder, backend="package", narrowed=None, settings=None, **attributes):
    folder.mkdir(exist_ok=True)
    model, description = load(saved, **attributes)
    description.write(folder / ASSET)
    files = [each for each in saved.iterdir() if is_config_or_tokenizer(each.name)]
    assets = {f"m.assets/{each.name}": each for each in [*files, folder / ASSET]}
    request = {"cpu": "x86-64-v3", "compiler": compiler()} if backend in ("aoti", "tvm") else {}
    request["settings"] = settings or {}
    arguments = backend, _FILES[backend], request, narrowed, assets
    return Built.from_capture(folder, model, capture(model), *arguments)
