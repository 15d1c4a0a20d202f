"""Decomposes the few operators whose results functionalization would change."""

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

aten = torch.ops.aten
_MEAN = 1


def apply(program: ExportedProgram) -> ExportedProgram:
    """Swaps the nodes' targets in place. The next trace records what the replacements do."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            is_update = node.target is aten.instance_norm.default and node.args[3] and node.args[5]
            node.target = _instance_norm if is_update else _LOSSES.get(node.target, node.target)
        module.recompile()
    return program


def _instance_norm(x: torch.Tensor, *arguments: Any) -> Any:
    """Updates the running statistics explicitly, since the operator's schema omits that write."""
    weight, bias, running_mean, running_variance, _, momentum, *rest = arguments
    variance, mean = torch.var_mean(x, list(range(2, x.dim())))
    for running, new in ((running_mean, mean), (running_variance, variance)):
        running.copy_(running * (1 - momentum) + new.mean(0) * momentum)
    return aten.instance_norm(x, weight, bias, None, None, True, momentum, *rest)


def _hinge(terms: torch.Tensor, is_counted: torch.Tensor) -> torch.Tensor:
    """Clamps at 0 and drops NaN terms, as eager's kernels do and torch's decompositions do not."""
    return torch.where(is_counted & (terms > 0), terms, 0)


def _reduced(losses: torch.Tensor, reduction: int, is_batch: bool) -> torch.Tensor:
    if not reduction and is_batch:
        return losses
    return losses.mean() if reduction == _MEAN else losses.sum()


def _multi_margin(
    x: torch.Tensor,
    target: torch.Tensor,
    p: float = 1,
    margin: float = 1,
    weight: torch.Tensor | None = None,
    reduction: int = _MEAN,
) -> torch.Tensor:
    scores, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    is_other = torch.arange(scores.shape[1]) != labels
    terms = _hinge(margin - scores.gather(1, labels) + scores, is_other) ** p
    terms = terms if weight is None else terms * weight.reshape(-1)[labels]
    return _reduced(terms.mean(1), reduction, target.dim() > 0)


def _multilabel_margin(
    x: torch.Tensor, target: torch.Tensor, reduction: int = _MEAN
) -> torch.Tensor:
    scores, labels = torch.atleast_2d(x), torch.atleast_2d(target)
    is_listed = (labels < 0).cumsum(1) == 0  # A row's labels end at its first -1.
    is_label = ((labels[..., None] == torch.arange(scores.shape[1])) & is_listed[..., None]).any(1)
    label_scores = scores.gather(1, torch.where(is_listed, labels, 0))
    is_counted = is_listed[..., None] & ~is_label[:, None]
    terms = _hinge(1 - label_scores[..., None] + scores[:, None], is_counted)
    return _reduced(terms.sum(1).mean(1), reduction, x.dim() > 1)


_LOSSES: dict[Any, Callable[..., torch.Tensor]] = {
    aten.multi_margin_loss.default: _multi_margin,
    aten.multilabel_margin_loss.default: _multilabel_margin,
}
