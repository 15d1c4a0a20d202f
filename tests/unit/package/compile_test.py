"""Tests packaging models, both flattened and with their structure preserved."""

import pytest
import torch
from scratch_artifacts import Built
from scratch_models import with_bottleneck, with_forward

from torch_exporter.errors import ExportError

WITH_NUMPY = "\n        import numpy.linalg" + with_forward(
    "return x * float(numpy.linalg.norm([3, 4]))"
)


def preserve(folder, source, **settings):
    request = {"settings": {"preserve_structure": True, **settings}}
    return Built(folder, source, "package", ["model.pt"], request=request)


def test_a_module_that_cannot_be_bundled_is_named(tmp_path):
    with pytest.raises(ExportError, match=r"(?s)numpy.* is not in `deps`.*`mock`.*`extern`"):
        preserve(tmp_path, WITH_NUMPY)


def test_extern_includes_submodules(tmp_path):
    assert not preserve(tmp_path, WITH_NUMPY, extern=["numpy"]).failures()


def test_mocking_what_the_model_needs_fails_the_build(tmp_path):
    with pytest.raises(ExportError, match=r"(?s)does not run on its own.*mocked"):
        preserve(tmp_path, WITH_NUMPY, mock=["numpy"])


def test_flattening_needs_no_library(tmp_path):
    built = Built(tmp_path, WITH_NUMPY, "package", ["model.pt"])
    assert not built.failures() and b"numpy" not in built.path.read_bytes()


def test_outputs_share_no_memory_and_only_those_that_would_are_copied(tmp_path):
    body = "y, z = x + 1, (x + 2).relu(); return x.relu(), y, y, z, z[0], x[0]"
    built = Built(tmp_path, with_forward(body), "package", ["model.pt"])
    (x,) = built.model.inputs("forward", {}, 5).args
    with torch.profiler.profile() as profile:
        outputs = built.artifact(x)
    torch.testing.assert_close(outputs, built.model.module(x))
    assert len({each.untyped_storage().data_ptr() for each in (x, *outputs)}) == 7
    assert sum(each.name == "aten::clone" for each in profile.events()) == 4


def test_padding_is_treated_as_in_the_references(tmp_path):
    source = """
        def Model():
            layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            return nn.TransformerEncoder(layer, 1)
        def get_inputs():
            padding = torch.arange(5) >= torch.tensor([[3], [5]])
            return {"src": torch.randn(2, 5, 8), "src_key_padding_mask": padding}
    """
    request = {"settings": {"preserve_structure": True}}
    built = Built(tmp_path, source, "package", ["model.pt"], request=request, seed=0)
    inputs = built.model.inputs("forward", {}, 5).kwargs
    expected = built.model.module(**inputs)
    torch.backends.mha.set_fastpath_enabled(True)  # As in a service's process.
    torch.testing.assert_close(built.artifact(**inputs), expected)


@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last"])
def test_views_of_a_convolution_see_the_layout_that_was_traced(tmp_path, layout):
    source = f"""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.convolution = nn.Conv2d(3, 4, 3)
            def forward(self, x):
                y = nn.functional.max_pool2d(self.convolution(x).relu(), 2)
                return y, y.flatten(1), y.as_strided([5], [3]) + 0
        def get_inputs(batch): return torch.randn(batch, 3, 8, 8).to(memory_format=torch.{layout})
    """
    built = Built(tmp_path, source, "package", ["model.pt"], dims={"batch": (1, 2, 4)}, seed=0)
    assert not built.failures()
    (filters,) = (x for x in built.artifact._loaded.program._initial.parameters() if x.dim() == 4)
    assert filters.is_contiguous() == (layout == "channels_last")


@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last"])
@pytest.mark.parametrize(("channels", "kernel"), [(8, 8), (1, 3)])
def test_one_pixel_or_one_channel_propagates_the_traced_layout(tmp_path, layout, channels, kernel):
    # After such an image in channels_last, capture refuses as_strided.
    result = {"result": "y"} if layout == "channels_last" else {}
    source = with_bottleneck(channels, kernel, layout, **result)
    assert not Built(tmp_path, source, "package", ["model.pt"], seed=0).failures()


@pytest.mark.parametrize(("channels", "kernel"), [(8, 8), (1, 3)])
def test_an_output_of_one_pixel_or_one_channel_has_eagers_strides(tmp_path, channels, kernel):
    source = f"""
        def Model(): return nn.Sequential(nn.Conv2d(3, {channels}, {kernel}), nn.ReLU())
        def get_inputs(): return torch.randn(2, 3, 8, 8)
    """
    built, x = Built(tmp_path, source, "package", ["model.pt"], seed=0), torch.randn(2, 3, 8, 8)
    assert built.artifact(x).stride() == built.model.module(x).stride()


def test_a_bfloat16_convolution_that_sees_only_padding(tmp_path):
    source = """
        def Model(): return nn.Conv2d(8, 9, (3, 1), stride=2, padding=1, dilation=2).bfloat16()
        def get_inputs(width): return torch.randn(1, 8, 9, width).bfloat16()
    """
    built = Built(tmp_path, source, "package", ["model.pt"], dims={"width": (1, 4, 9)}, seed=0)
    assert not built.failures()
