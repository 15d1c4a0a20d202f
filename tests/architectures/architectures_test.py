"""A sample of the sweep on TVM. `--test_env=SEED=1` draws another architecture."""

import os
import random

import from_transformers  # noqa: F401 - these two add the architectures
import from_vision_libraries  # noqa: F401
from architecture import ALL, source_of
from scratch_artifacts import Built, compiler


def built_for_tvm(folder, name):
    files, request = ["m.so", "m.weights.safetensors"], {"cpu": "x86-64-v3", "compiler": compiler()}
    return Built(
        folder, source_of(name), "tvm", files, request=request, dims=ALL[name].dims, seed=0
    )


def test_a_detector_runs_from_image_to_boxes_in_cc(tmp_path):
    built = built_for_tvm(tmp_path, "faster_rcnn")
    assert len(built.artifact(*ALL["faster_rcnn"].inputs())[0]["boxes"]) > 1
    assert not built.failures_from_cc("tvm")


def test_a_language_model(tmp_path):
    names = [name for name, each in ALL.items() if each.family in ("text", "mixture of experts")]
    name = random.Random(int(os.environ.get("SEED", "0"))).choice(names)
    assert not built_for_tvm(tmp_path, name).failures(), name
