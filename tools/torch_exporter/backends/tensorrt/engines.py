"""Builds one TensorRT engine, and describes its inputs and outputs."""

import dataclasses
import itertools
import multiprocessing
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_artifacts.signature import Dim, dtype_name
from torch_exporter.backends.tensorrt import torch_trt
from torch_exporter.backends.tensorrt.torch_trt import trt
from torch_exporter.errors import ExportError

# TensorRT also takes uint8, but torch_tensorrt's runtime cannot load such an engine.
DTYPES = (
    *(torch.bool, torch.int8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32),
)
_DTYPE_NAMES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}
_Outcome = tuple[bytes | None, list[str]]  # The plan, and the errors that the builder logged.


class BuilderError(ExportError):
    """TensorRT took every layer, and then failed on the network as a whole."""


@dataclasses.dataclass(frozen=True)
class Engine:
    plan: bytes
    # These come from the network's definition, since only a GPU can open the plan.
    inputs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    fields: list[str]  # The arguments with which torch_tensorrt's runtime loads the plan.


def example_values(module: torch.fx.GraphModule) -> tuple[list[Any], list[Any]]:
    """Returns the fake tensors and symbolic sizes of the module's inputs, and of its outputs."""
    ends = module.graph.find_nodes(op="placeholder"), module.graph.output_node().args
    ins, outs = ([node.meta["val"] for node in pytree.tree_leaves(each)] for each in ends)
    return ins, outs


def build(
    module: torch.fx.GraphModule,
    names: Sequence[str],
    symbols: Mapping[Any, Dim],
    settings: Any,
    archs: Sequence[int],
) -> Engine:
    """Returns the module's engine. `names` are those of its inputs and then its outputs."""
    (ins, outs), names = example_values(module), _binding_names(names)
    _require_loadable(names, ins, outs, symbols)
    inputs = {name: _input(each, symbols) for name, each in zip(names, ins, strict=False)}
    outputs = dict(zip(names[len(ins) :], map(_dtype, outs), strict=True))
    builder, network, config, converter = torch_trt.convert(module, inputs, outputs, settings)
    # Otherwise TensorRT may compute as though there were no NaN.
    config.set_flag(trt.BuilderFlag.STRICT_NANS)
    if torch_trt.IS_RTX:
        config.num_compute_capabilities = len(archs)
        for index, arch in enumerate(archs):
            if not config.set_compute_capability(trt.ComputeCapability(arch), index):
                raise ExportError(f"TensorRT for RTX rejects the architecture {arch}.")

    (profile,) = converter.optimization_profiles or [None]
    bound_in = [_binding(network.get_input(n), profile) for n in range(network.num_inputs)]
    bound_out = [_binding(network.get_output(n), None) for n in range(network.num_outputs)]
    _require_as_traced([*bound_in, *bound_out], names, [*ins, *outs])

    def run_builder() -> _Outcome:
        with torch_trt.capture_errors() as errors:
            plan = builder.build_serialized_network(network, config)
        return None if plan is None else bytes(plan), errors

    # Classic TensorRT has started CUDA, which does not survive a fork.
    plan, errors = _in_child(run_builder) if torch_trt.IS_RTX else run_builder()
    if plan is None:
        raise BuilderError("\n  ".join(["TensorRT cannot build the engine:", *errors[:4]]))
    fields = torch_trt.engine_fields(list(inputs), list(outputs), min(archs))
    return Engine(plan, bound_in, bound_out, fields)


def _in_child(run_builder: Callable[[], _Outcome]) -> _Outcome:
    """Survives a crash of the builder, which some graphs with attention layers cause."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=lambda: sender.send(run_builder()))
    child.start()
    sender.close()
    try:
        outcome: _Outcome = receiver.recv()
    except EOFError:
        outcome = None, ["its builder crashed."]
    child.join()
    return outcome


def may_be_empty(example: Any, symbols: Mapping[Any, Dim]) -> bool:
    return any(_size_range(length, symbols)[0] == 0 for length in getattr(example, "shape", ()))


def _require_loadable(
    names: Sequence[str], ins: Sequence[Any], outs: Sequence[Any], symbols: Mapping[Any, Dim]
) -> None:
    for name, example in zip(names, [*ins, *outs], strict=True):
        if (dtype := _dtype(example)) not in DTYPES:
            raise ExportError(f"An engine cannot take or return '{name}', which is {dtype}.")
    for name, example in zip(names[len(ins) :], outs, strict=True):
        # The runtime gives it no address, and would not notice that TensorRT then does nothing.
        if may_be_empty(example, symbols):
            raise ExportError(
                f"An engine's output cannot be empty, but '{name}' can be. Raise the minimum in "
                "`dims`, or keep the operator that makes it in torch."
            )


def _binding_names(names: Sequence[str]) -> list[str]:
    """Returns the names made unique and without `%`, which torch_tensorrt uses as a separator."""
    unique: list[str] = []
    for name in (re.sub(r"[%\0]", "_", each) for each in names):
        spellings = (f"{name}_{number}" if number else name for number in itertools.count())
        unique.append(next(each for each in spellings if each not in unique))
    return unique


def _dtype(example: Any) -> torch.dtype:
    return example.dtype if isinstance(example, torch.Tensor) else torch.int64


def _size_range(length: Any, symbols: Mapping[Any, Dim]) -> tuple[int, int, int]:
    """Returns a length's minimum, typical value and maximum. It may shrink as a dim grows."""
    if isinstance(length, int):
        return length, length, length
    expr = length.node.expr
    used = list(expr.free_symbols)
    corners = itertools.product(*(dataclasses.astuple(symbols[each]) for each in used))
    values = [int(expr.subs(dict(zip(used, each, strict=True)))) for each in corners]
    return min(values), int(expr.subs({x: symbols[x].typical for x in used})), max(values)


def _input(example: Any, symbols: Mapping[Any, Dim]) -> Any:
    """Returns an input's optimization profile. A symbolic size is passed as a shape tensor."""
    is_size = not isinstance(example, torch.Tensor)
    ranges = [_size_range(length, symbols) for length in ([example] if is_size else example.shape)]
    low, typical, high = ([sizes[end] for sizes in ranges] for end in range(3))
    if low == high and not is_size:
        return torch_trt.Input(shape=tuple(low), dtype=example.dtype)
    return torch_trt.Input(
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
