"""Ranks a quantized model's layers by the error that each alone adds to the model's results.

All layers are compiled side by side as one model, in which each gets eager PyTorch's inputs. The
rest of the model then runs eagerly on one layer's result at a time.
"""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence

import torch
from torch.fx import Node

from torch_artifacts.testing.cases import Call, Case
from torch_exporter.backends.variants import Plan
from torch_exporter.capture.graph import submodule_of
from torch_exporter.debugging.debugged_model import DebuggedModel
from torch_exporter.debugging.prefixes import PureMethod, is_getitem, is_tensor, tensor_results
from torch_exporter.debugging.runner import Failure
from torch_exporter.errors import ExportError

_WITH_WEIGHTS = (
    "addmm baddbmm bmm einsum linear matmul mm conv1d conv2d conv3d convolution conv_transpose1d "
    "conv_transpose2d conv_transpose3d gru lstm rnn_relu rnn_tanh scan"
)


def ranking(model: DebuggedModel) -> list[tuple[str, float]]:
    """Returns each submodule that has layers with the relative error that it adds, worst first."""
    request, errors = model.request, collections.defaultdict[str, float](float)
    signature = Plan(request.model_signature).for_back_end()
    # Calibration data is the user's own, and so says more than generated inputs do.
    calls = dict(model.pure_calls([*request.calibration, *request.examples][0]))
    for name, arguments in calls.items():
        for submodule, error in _errors(
            model, PureMethod(request.graph, signature, name), arguments
        ):
            errors[submodule] = max(errors[submodule], error)
    return sorted(errors.items(), key=lambda pair: -pair[1])


def _errors(
    model: DebuggedModel, method: PureMethod, arguments: Sequence[torch.Tensor]
) -> Iterator[tuple[str, float]]:
    constants = set(method.weights)
    for node in method.module.graph.nodes:
        if node.op != "placeholder" and constants.issuperset(node.all_input_nodes):
            constants.add(node)
    layers = [x for x in method.operators if x not in constants and _is_layer(x, constants)]
    if not layers:
        return
    given = [x for layer in layers for x in layer.all_input_nodes if x not in constants]
    wanted, values = method.run(model.tensors, arguments, keep={*given, *tensor_results(layers)})
    apart = method.side_by_side(layers, constants, values)
    (compiled,) = apart.signature.methods.values()
    inputs = {spec.name: each for spec, each in zip(compiled.inputs, apart.inputs, strict=True)}
    cases = [Case("layers", [Call(method.name, inputs, [])])]
    request = dataclasses.replace(
        model.request,
        graph=apart.graph,
        signature=apart.signature,
        model_signature=apart.signature,
        examples=cases,
        calibration=cases if model.request.calibration else (),
        extra_inputs={},
    )
    (results,) = model.runner.run(
        request, [apart.inputs], lambda artifact, x: artifact.method(method.name).call_flat(x)
    )
    if isinstance(results, Failure):
        raise ExportError(f"the layers fail when they run apart: {results.message}")
    by_submodule = collections.defaultdict[str, dict[Node, torch.Tensor]](dict)
    for node, result in zip(apart.results, results, strict=True):
        layer = node.all_input_nodes[0] if is_getitem(node) else node
        by_submodule[submodule_of(layer)][node] = result
    for submodule, replaced in by_submodule.items():
        got, _ = method.run(model.tensors, arguments, replaced)
        yield submodule, max(map(_relative_error, got, wanted), default=0)


def _is_layer(node: Node, constants: set[Node]) -> bool:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    has_weight = any(x in constants and is_tensor(x) for x in node.all_input_nodes)
    return name in _WITH_WEIGHTS.split() and has_weight


def _relative_error(got: torch.Tensor, wanted: torch.Tensor) -> float:
    """Returns the norm of the error over that of the result, or the share of wrong integers."""
    if got.shape != wanted.shape:
        return math.inf
    if not wanted.is_floating_point():
        return float((got != wanted).sum() / max(wanted.numel(), 1))
    got, wanted = (each[wanted.isfinite()].double() for each in (got, wanted))
    return float(((got - wanted).norm() / wanted.norm().clamp(min=1e-30)).nan_to_num(math.inf))
