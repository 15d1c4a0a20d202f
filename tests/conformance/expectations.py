"""Says whether an operator's results are right.

They are if they agree with eager PyTorch as closely as validation demands. Where eager's own
rounding or overflow spoils its result, they may agree with the same call in float64 instead.
"""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_artifacts.testing.cases import Expected
from torch_artifacts.testing.compare import Tolerances
from torch_exporter.validation.agreement import disagreement
from torch_exporter.validation.rounding import SimulatedRounding

# Eager finds these means by Welford's method. Of a row with an infinity, that gives the infinity if
# it comes last and NaN if not, so there either will do.
_WELFORD_MEANS = ("native_group_norm", "native_layer_norm", "std_mean", "var_mean")
# PyTorch leaves open which of several equal values, or of several NaNs, these point to.
_POSITIONS = ("argsort", "kthvalue", "mode", "sort", "topk")
_FFTS = ("fft.", "stft")
_FACTORIZATIONS = (
    *("cholesky", "logdet", "lu", "matrix_exp", "triangular_solve"),
    *(f"linalg.{x}" for x in ("cholesky", "det", "inv", "lu", "slogdet", "solve", "tensor")),
)
_POOLED_POSITIONS = ("nn.functional.adaptive_max_pool", "nn.functional.max_pool")


def problem_with(sample, tensors, results, has_ties):
    """Returns what is wrong with the artifact's results for these tensors, or None."""
    if _is_unspecified(sample, tensors, has_ties):
        return None
    wanted = sample.eager(tensors)
    with sdpa_kernel(SDPBackend.MATH):
        exact = (
            sample.eager([x.double() if x.is_floating_point() else x for x in tensors]) or wanted
        )
    # A small error would move a tie to one side, and so excuse any way of rounding it.
    seeds = range(0 if has_ties else 3)
    rounded = [sample.eager(list(map(SimulatedRounding(x).perturbed, tensors))) for x in seeds]
    is_half = any(each.dtype is torch.float16 for each in (*tensors, *wanted))
    tolerances = Tolerances("float16" if is_half else "float32")

    def problem(index, got, want):
        # The inputs are exact here, so only a float result can blame rounding.
        others = [run[index] for run in rounded if run and want.is_floating_point()]
        if got.shape == want.shape and got.dtype == want.dtype:
            got = torch.where(_is_open(sample, tensors, index, got, want), want, got)
        expected, *runs = (Expected.of("output", each) for each in (want, *others))
        return disagreement(got, expected, runs, tolerances)

    for index, (got, want) in enumerate(zip(results, wanted, strict=True)):
        found = problem(index, got, want)
        is_comparable = want.is_floating_point() and exact[index].shape == want.shape
        if found and (not is_comparable or problem(index, got, exact[index].to(want.dtype))):
            return f"output {index}: {found}"
    return None


def _is_unspecified(sample, tensors, has_ties):
    name, (_, _, kwargs) = sample.operator.name, sample.structure.unflatten(sample.leaves)
    if name == "mode" or (name == "unique" and kwargs.get("dim") is not None):
        return tensors[0].isnan().any()  # Eager sorts these with a test that does not order NaN.
    if has_ties and name in ("lu", "linalg.lu", "linalg.lu_factor", "linalg.lu_factor_ex"):
        return True  # Rounding decides between pivots of equal size.
    # Which pivots LAPACK picks among such values depends on its algorithm.
    return name.startswith(_FACTORIZATIONS) and not tensors[0].isfinite().all()


def _is_open(sample, tensors, index, got, want):
    """Returns, for each element, whether PyTorch could as well have given what the artifact did."""
    name = sample.operator.name
    if name in _WELFORD_MEANS and index == 1:
        return got.isinf() & want.isnan()
    if name.startswith(_FFTS) and not tensors[0].isfinite().all():
        # Which terms an FFT leaves out, as they are multiplied by zero, depends on its algorithm.
        return ~got.isfinite() & ~want.isfinite().all()
    if name == "linalg.cholesky_ex" and index == 0 and sample.eager(tensors)[1].any():
        return torch.tensor(True)  # LAPACK stops halfway, as `info` says.
    if name.endswith("polygamma"):
        # At a pole, eager's trigamma divides by the rounding error of sin(pi * x).
        return (tensors[0] < 0) & (tensors[0] % 1 == 0) & (got == torch.inf)
    if name.startswith(_FFTS) and want.numel():
        # Each result of an FFT is a sum of all inputs, so it is rounded at the largest's scale.
        return (got - want).abs() <= want.abs().max() * 4 * torch.finfo(want.dtype).eps
    if name == "max_pool2d_with_indices_backward":
        return tensors[0].isnan()  # The gradient goes to whichever NaN the index points to.
    is_position = index == 1 or name == "argsort"
    if (
        not is_position
        or not name.startswith((*_POSITIONS, *_POOLED_POSITIONS))
        or not tensors[0].dim()
    ):
        return torch.tensor(False)
    _, args, kwargs = sample.structure.unflatten(sample.leaves)
    if name in _POSITIONS:
        after_count = args[1:] if name in ("kthvalue", "topk") else args
        axis = kwargs.get("dim", after_count[0] if after_count else -1)
        kept = (x if x.dim() == tensors[0].dim() else x.unsqueeze(axis) for x in (got, want))
        first, second = (tensors[0].gather(axis, each).view(got.shape) for each in kept)
        return ((first == second) | (first.isnan() & second.isnan())) & (not kwargs.get("stable"))
    sides = int(name[-2])
    images = tensors[0].flatten(-sides)
    # A window that holds only padding gives an index past the end, in eager too.
    indices = (each.flatten(-sides).clamp(max=images.shape[-1] - 1) for each in (got, want))
    first, second = (images.gather(-1, each) for each in indices)
    return (first.isnan() & second.isnan()).view(got.shape)
