import pytest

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
