"""Tests how a model's source files and dependencies are imported."""

import sys

import pytest
from scratch_models import refusal, with_forward

from torch_exporter.model import sources
from torch_exporter.model.spec import ModelSpec


@pytest.mark.parametrize(
    "files",
    [
        {"resnet/resnet.py": "from resnet.blocks import VALUE", "resnet/blocks.py": "VALUE = 7"},
        {"vit/vit.py": "from .blocks import VALUE", "vit/blocks.py": "VALUE = 7"},
        {"flat/main.py": "from sibling import VALUE", "flat/sibling.py": "VALUE = 7"},
        {
            "library/net.py": "from .layers import VALUE",
            "library/layers.py": "VALUE = 7",
            "library/__init__.py": "from .net import VALUE",
        },
        {"tokenize.py": "VALUE = 7"},
        {"json/net.py": "VALUE = 7"},
        {"release-1.2/net.py": "VALUE = 7"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_main_imports_as_it_would_in_a_py_binary(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    main = next(iter(files))
    spec = ModelSpec(main, "", module=main.removesuffix(".py").replace("/", "."), imports=["."])
    assert sources.import_main(spec, tmp_path).VALUE == 7


@pytest.mark.parametrize(
    ("name", "tag", "message"),
    [
        ("torch", "cp311-cp311", "bring torch 1.0 and 2."),
        ("scipy", "cp312-cp312", "scipy for Python 3.12, but the SDK has 3.11"),
    ],
)
def test_deps_for_another_torch_or_python_are_named(tmp_path, monkeypatch, name, tag, message):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (info := tmp_path / f"wheels/{name}-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    (info / "WHEEL").write_text(f"Tag: {tag}-linux_x86_64\n")
    assert message in refusal(tmp_path, with_forward("return -x"), imports=["wheels"])
