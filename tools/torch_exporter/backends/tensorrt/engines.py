"""Builds one engine, and notes what its network takes and gives."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_artifacts.signature import Dim, dtype_name
from torch_exporter.backends.tensorrt import library
from torch_exporter.backends.tensorrt.library import trt
from torch_exporter.errors import ExportError

# TensorRT also takes uint8, but torch_tensorrt's runtime cannot load such an engine.
DTYPES = (
    *(torch.bool, torch.int8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32),
)
_DTYPE_NAMES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}


@dataclasses.dataclass(frozen=True)
class Engine:
    plan: bytes
    # From the network's definition, since only a GPU can open the plan.
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    fields: list[str]  # For torch_tensorrt's runtime.


def examples_of(module: torch.fx.GraphModule) -> tuple[list[Any], list[Any]]:
    """The fake tensors and sizes that it takes, and those that it gives."""
    ends = module.graph.find_nodes(op="placeholder"), module.graph.output_node().args
    taken, given = ([node.meta["val"] for node in pytree.tree_leaves(each)] for each in ends)
    return taken, given


def build(
    module: torch.fx.GraphModule,
    names: Sequence[str],
    symbols: Mapping[Any, Dim],
    settings: Any,
    archs: Sequence[int],
) -> Engine:
    """`names` are for its inputs and then its outputs."""
    (taken, given), names = examples_of(module), _binding_names(names)
    _require_loadable(names, taken, given, symbols)
    inputs = {name: _input(each, symbols) for name, each in zip(names, taken, strict=False)}
    outputs = dict(zip(names[len(taken) :], map(_dtype, given), strict=True))
    builder, network, config, converter = library.convert(module, inputs, outputs, settings)
    # Otherwise it may compute as though there were no NaN.
    config.set_flag(trt.BuilderFlag.STRICT_NANS)
    if library.IS_RTX:
        config.num_compute_capabilities = len(archs)
        for index, arch in enumerate(archs):
            if not config.set_compute_capability(trt.ComputeCapability(arch), index):
                raise ExportError(f"TensorRT for RTX rejects the architecture {arch}.")

    (profile,) = converter.optimization_profiles or [None]
    bound_in = [_binding(network.get_input(n), profile) for n in range(network.num_inputs)]
    bound_out = [_binding(network.get_output(n), None) for n in range(network.num_outputs)]
    _require_as_traced([*bound_in, *bound_out], names, [*taken, *given])
    with library.errors_kept() as errors:
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise ExportError("\n  ".join(["TensorRT cannot build the engine:", *errors[:4]]))
    fields = library.engine_fields("engine", list(inputs), list(outputs), min(archs))
    return Engine(bytes(plan), bound_in, bound_out, fields)


def _require_loadable(
    names: Sequence[str], taken: Sequence[Any], given: Sequence[Any], symbols: Mapping[Any, Dim]
) -> None:
    for name, example in zip(names, [*taken, *given], strict=True):
        if _dtype(example) not in DTYPES:
            raise ExportError(f"An engine cannot take or give '{name}', which is {example.dtype}.")
    for name, example in zip(names[len(taken) :], given, strict=True):
        # The runtime gives it no address, and would not notice that TensorRT then does nothing.
        if any(_span(length, symbols)[0] == 0 for length in getattr(example, "shape", ())):
            raise ExportError(
                f"An engine's output cannot be empty, but '{name}' can be. Raise the minimum in "
                "`dims`, or keep the operator that makes it in torch."
            )


def _binding_names(names: Sequence[str]) -> list[str]:
    """torch_tensorrt joins them with `%`, and TensorRT wants each only once."""
    unique: list[str] = []
    for name in (re.sub(r"[%\0]", "_", each) for each in names):
        spellings = (f"{name}_{number}" if number else name for number in itertools.count())
        unique.append(next(each for each in spellings if each not in unique))
    return unique


def _dtype(example: Any) -> torch.dtype:
    return example.dtype if isinstance(example, torch.Tensor) else torch.int64


def _span(length: Any, symbols: Mapping[Any, Dim]) -> tuple[int, int, int]:
    """Its least, typical and greatest value. It may shrink as a dim grows."""
    if isinstance(length, int):
        return length, length, length
    expr = length.node.expr
    used = list(expr.free_symbols)
    corners = itertools.product(*(dataclasses.astuple(symbols[each]) for each in used))
    values = [int(expr.subs(dict(zip(used, each, strict=True)))) for each in corners]
    return min(values), int(expr.subs({x: symbols[x].typical for x in used})), max(values)


def _input(example: Any, symbols: Mapping[Any, Dim]) -> Any:
    """A size that the torch part hands over is a shape tensor, whose profile holds its values."""
    is_size = not isinstance(example, torch.Tensor)
    spans = [_span(length, symbols) for length in ([example] if is_size else example.shape)]
    low, typical, high = ([span[end] for span in spans] for end in range(3))
    if low == high and not is_size:
        return library.Input(shape=tuple(low), dtype=example.dtype)
    return library.Input(
        min_shape=low,
        opt_shape=typical,
        max_shape=high,
        dtype=_dtype(example),
        is_shape_tensor=is_size,
    )


def _binding(tensor: Any, profile: Any) -> dict[str, Any]:
    dtype = _DTYPE_NAMES.get(tensor.dtype.name, tensor.dtype.name.lower())
    binding = {"name": tensor.name, "dtype": dtype, "shape": list(tensor.shape)}
    if profile and -1 in binding["shape"]:
        binding["profile"] = list(map(list, profile.get_shape(tensor.name)))
    elif profile and (values := profile.get_shape_input(tensor.name)):
        binding["values"] = [each[0] for each in values]
    return binding


def _require_as_traced(
    bindings: Sequence[Mapping[str, Any]], names: Sequence[str], examples: Sequence[Any]
) -> None:
    if [each["name"] for each in bindings] != list(names):
        raise ExportError(f"TensorRT's network has the tensors {bindings}, instead of {names}.")
    for binding, example in zip(bindings, examples, strict=True):
        shape = binding["shape"]
        fits = not isinstance(example, torch.Tensor) or (
            len(shape) == example.dim()
            and all(x == -1 or str(x) == str(y) for x, y in zip(shape, example.shape, strict=True))
        )
        if not fits or binding["dtype"] != dtype_name(_dtype(example)):
            raise ExportError(
                f"torch_tensorrt converts the graph wrongly: it gives {binding} for {example}.\n"
                "Keep the operator that makes it in torch, with `torch_executed_ops`."
            )
