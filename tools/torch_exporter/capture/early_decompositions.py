"""Decomposes the few operators that functionalization would change, or that JSON cannot hold."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.export import ExportedProgram

aten = torch.ops.aten
_WHILE_LOOP = torch.ops.higher_order.while_loop
_MEAN = 1


def apply(program: ExportedProgram) -> ExportedProgram:
    """Swaps the nodes' targets in place. The next trace records what the replacements do."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            is_update = node.target is aten.instance_norm.default and node.args[3] and node.args[5]
            node.target = _instance_norm if is_update else _TABLE.get(node.target, node.target)
        module.recompile()
    return program


def _instance_norm(x: torch.Tensor, *arguments: Any) -> Any:
    """Updates the running statistics explicitly, since the operator's schema omits that write."""
    weight, bias, running_mean, running_variance, _, momentum, *rest = arguments
    variance, mean = torch.var_mean(x, list(range(2, x.dim())))
    for running, new in ((running_mean, mean), (running_variance, variance)):
        running.copy_(running * (1 - momentum) + new.mean(0) * momentum)
    return aten.instance_norm(x, weight, bias, None, None, True, momentum, *rest)


class _WhileLoopOfTensors(HigherOrderOperator):
    """Carries each number as a tensor. Only such an operator may take subgraphs as arguments."""

    def __call__(
        self, test: Any, step: Any, initial: Sequence[Any], operands: Any, **options: Any
    ) -> Any:
        is_number = [not isinstance(each, torch.Tensor) for each in initial]

        def boxed(*values: Any) -> tuple[torch.Tensor, ...]:
            return tuple(x if isinstance(x, torch.Tensor) else torch.full((), x) for x in values)

        def unboxed(values: Sequence[Any]) -> list[Any]:
            own = (x.item() if number else x for x, number in zip(values, is_number, strict=False))
            return [*own, *values[len(initial) :]]

        def boxed_test(*values: Any) -> Any:
            holds = test(*unboxed(values))
            return (
                holds
                if isinstance(holds, torch.Tensor)
                else torch.scalar_tensor(holds, dtype=torch.bool)
            )

        return unboxed(
            _WHILE_LOOP(
                boxed_test,
                lambda *x: boxed(*step(*unboxed(x))),
                boxed(*initial),
                tuple(operands),
                **options,
            )
        )


@aten.cov.default.py_impl(torch.DispatchKey.CompositeImplicitAutograd)
def _covariance(
    x: torch.Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None
) -> Any:
    """Only tracing uses this. ATen's own branches on values, in order to warn."""
    rows = torch.atleast_2d(x if x.is_floating_point() else x.float())
    weights = torch.ones_like(rows[0])
    for each in (each for each in (fweights, aweights) if each is not None):
        weights = weights * each
    total = weights.sum()
    lost = correction * (1 if aweights is None else (weights * aweights).sum() / total)
    centered = rows - (rows * weights).sum(1, keepdim=True) / total
    result = (centered @ (centered * weights).T / (total - lost).clamp(min=0)).to(rows.dtype)
    return result if x.dim() == 2 and x.shape[0] != 1 else result[0, 0]


@aten.max_pool1d.default.py_impl(torch.DispatchKey.CompositeImplicitAutograd)
def _max_pool1d(
    x: torch.Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Any:
    """ATen's own reads the sizes as numbers, which fixes every dim."""
    window = [1, *kernel_size], [1, *(stride or kernel_size)], [0, *padding], [1, *dilation]
    return aten.max_pool2d(x.unsqueeze(-2), *window, ceil_mode).squeeze(-2)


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


_TABLE: dict[Any, Callable[..., Any]] = {
    _WHILE_LOOP: _WhileLoopOfTensors("while_loop_of_tensors"),  # type: ignore[no-untyped-call]
    aten.max_pool1d.default: _max_pool1d,
    aten.multi_margin_loss.default: _multi_margin,
    aten.multilabel_margin_loss.default: _multilabel_margin,
}
