"""Operators that some back ends get only through the shared decompositions."""

from backend import build, slow_to_compile
from scratch_models import with_expressions


def failures(folder, expressions, inputs, *, members="pass", dims=None):
    return build(folder, with_expressions(expressions, inputs, members, dims), dims=dims).failures()


@slow_to_compile
def test_complex_numbers_and_fourier_transforms(tmp_path):
    expressions = """
        torch.view_as_real(torch.view_as_complex(x.view(-1, 3, 2)) * self.turns[: x.shape[0]])
        torch.polar(x.abs(), x).conj().exp().angle().cos()
        torch.fft.fft2(x).real
        torch.fft.irfft(torch.fft.rfft(x, norm="ortho") * 1j, 6)
        torch.stft(wave, 100, 40, window=torch.hann_window(100), return_complex=True).abs()
        torch.fft.rfft(wave).imag
    """
    members = "self.register_buffer('turns', torch.polar(torch.ones(9, 3), torch.randn(9, 3)))"
    inputs = {"x": "torch.randn(n, 6)", "wave": "torch.randn(samples) / 8"}
    assert not failures(
        tmp_path,
        expressions,
        inputs,
        members=members,
        dims={"n": (1, 4, 9), "samples": (200, 300, 700)},
    )


@slow_to_compile
def test_sorting_searching_and_reducing(tmp_path):
    expressions = """
        n.sort(stable=True, descending=True), x.median(0), x.cummax(0), x.logcumsumexp(0)
        torch.searchsorted(x.sort().values, x), torch.bucketize(x, torch.linspace(-1, 1, 5))
        x.scatter_reduce(1, n, x, "amax"), x.scatter_reduce(1, n, x, "mean", include_self=False)
        self.bag(n), F.embedding_bag(n.flatten(), self.bag.weight, n[:2, 0] * 0, mode="max")
        x.tanh().erfinv(), x.lgamma(), (x.abs() + 0.1).digamma()
        torch.linalg.solve(x.t() @ x + torch.eye(5), x.t()), (x.t() @ x + torch.eye(5)).inverse()
    """
    inputs = {"x": "torch.randn(rows, 5)", "n": "torch.randint(5, (rows, 5))"}
    assert not failures(
        tmp_path,
        expressions,
        inputs,
        members="self.bag = nn.EmbeddingBag(5, 3)",
        dims={"rows": (2, 4, 11)},
    )


@slow_to_compile
def test_pooling_and_resizing_with_dynamic_sides(tmp_path):
    expressions = """
        F.adaptive_avg_pool2d(x[:, 0], (3, 2)), F.adaptive_max_pool2d(x[:, 0], 4, True)
        F.interpolate(x[:, 0], (4, 5), mode="bicubic", antialias=True)
        F.interpolate(x[:, 0], scale_factor=0.5, mode="bilinear", antialias=True)
        F.max_pool3d(x, 2), F.avg_pool3d(x, 3, 2, 1), self.convolution(x)
        F.grid_sample(x, x[:, :, :, :, :3].tanh() * 1.1, align_corners=False)
    """
    members, dims = "self.convolution = nn.Conv3d(2, 3, 3, 2, 1)", {"side": (6, 9, 20)}
    assert not failures(
        tmp_path, expressions, {"x": "torch.randn(1, 2, 4, side, 7)"}, members=members, dims=dims
    )
