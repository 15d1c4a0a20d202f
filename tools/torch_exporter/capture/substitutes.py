"""Replaces, while tracing, the functions of libraries that no back end could otherwise hold."""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from torch_exporter.capture import detection, recurrent
from torch_exporter.capture.bounds import require_at_most


def grouped_mm(
    rows: torch.Tensor,
    weights: torch.Tensor,
    offs: Any = None,
    bias: Any = None,
    out_dtype: Any = None,
) -> torch.Tensor:
    """Multiplies each expert's run of rows by that expert's weights. `offs` has the runs' ends."""
    if rows.dim() != 2 or weights.dim() != 3 or bias is not None:
        return torch.ops.aten._grouped_mm(rows, weights, offs, bias, out_dtype)  # type: ignore[no-any-return]
    ends = offs.long()
    starts = torch.cat([ends.new_zeros(1), ends[:-1]])
    counts, parts = ends - starts, []
    for expert in range(weights.shape[0]):
        count: Any = counts[expert].item()
        require_at_most(count, rows.shape[0])
        parts.append(rows.index_select(0, torch.arange(count) + starts[expert]) @ weights[expert])
    # Rows past the last run get zeros. Gathering also gives the result its known length back.
    table = torch.cat([*parts, rows.new_zeros(1, weights.shape[2])])
    positions = torch.minimum(torch.arange(rows.shape[0]), ends[-1])
    return table.index_select(0, positions).to(out_dtype or rows.dtype)


def _linear_recurrence(decays: torch.Tensor, terms: torch.Tensor) -> torch.Tensor:
    """Returns h[t] = decays[t] * h[t - 1] + terms[t], for each t along axis 1."""

    def step(state: torch.Tensor, decay: torch.Tensor, term: torch.Tensor) -> list[torch.Tensor]:
        state = (decay * state + term).contiguous()
        return [state, state.clone()]

    xs = [each.transpose(0, 1).contiguous() for each in (decays, terms)]
    _, states = torch.ops.higher_order.scan(step, [terms.new_zeros(xs[1].shape[1:])], xs, ())
    return states.transpose(0, 1)  # type: ignore[no-any-return]


def _selective_scan(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Sends Mamba's scan to the function that it would take from mambapy, and not a Python loop."""
    sys.modules["mambapy.pscan"] = types.SimpleNamespace(pscan=_linear_recurrence)  # type: ignore[assignment]
    try:
        return original(*args, **kwargs | {"use_mambapy": True})
    finally:
        del sys.modules["mambapy.pscan"]


_OPERATORS: dict[tuple[str, str], Callable[..., Any]] = {
    ("torchvision", "deform_conv2d"): detection.deform_conv2d,
    ("torchvision", "nms"): detection.nms,
    ("torchvision", "roi_align"): detection.roi_align,
    ("transformers", "grouped_mm_fallback"): grouped_mm,
}
_IN_DETECTORS: dict[str, Callable[..., Any]] = {
    "_utils.BoxCoder.decode": detection.decode_boxes,
    "transform.paste_masks_in_image": detection.paste_masks,
}


@contextlib.contextmanager
def applied() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(recurrent.traced_as_loops())
        stack.enter_context(mock.patch.object(torch, "_grouped_mm", grouped_mm))
        for (library, name), function in _OPERATORS.items():
            if operator := getattr(getattr(torch.ops, library), name, None):
                # `_op` is private. It is what calling the operator runs.
                for each in (operator, operator.default):
                    stack.enter_context(mock.patch.object(each, "_op", function))
        if "torchvision.models.detection" in sys.modules:
            for name, function in _IN_DETECTORS.items():
                stack.enter_context(mock.patch(f"torchvision.models.detection.{name}", function))
        for name, module in list(sys.modules.items()):
            names = getattr(module, "__dict__", {})
            # This function branches on the number of boxes. Any module may have imported it.
            if getattr(names.get("batched_nms"), "__module__", "") == "torchvision.ops.boxes":
                stack.enter_context(mock.patch.object(module, "batched_nms", detection.batched_nms))
            if name.startswith("transformers.models.") and "mamba_selective_scan" in names:
                scan = functools.partial(_selective_scan, names["mamba_selective_scan"])
                patch: dict[str, Any] = {
                    "mamba_selective_scan": scan,
                    "is_mambapy_available": lambda: True,
                }
                stack.enter_context(mock.patch.multiple(module, **patch))
        yield
