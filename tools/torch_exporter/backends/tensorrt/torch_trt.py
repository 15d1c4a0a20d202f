"""Wraps torch_tensorrt and whichever TensorRT is installed, so that they work without a GPU.

All use of torch_tensorrt's private API is here. Its public `compile` needs a GPU even with RTX,
since it loads each engine that it builds. tests/unit/tensorrt fails if an upgrade moves any of it.
"""

import contextlib
import importlib
import importlib.util
import logging.handlers
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch

from torch_exporter.backends.tensorrt.decompositions import with_fixes
from torch_exporter.errors import ExportError
from torch_exporter.lowering.provenance import origin_of

IS_RTX = importlib.util.find_spec("tensorrt_rtx_bindings") is not None
NAME = "tensorrt_rtx" if IS_RTX else "tensorrt"

# NVIDIA gives the bindings this name in a package that has no wheel.
trt: Any = sys.modules.setdefault(NAME, importlib.import_module(f"{NAME}_bindings"))
# The import asks whether this is one of NVIDIA's embedded boards.
with mock.patch.multiple(torch.cuda, get_device_capability=lambda: (8, 0), current_device=int):
    import torch_tensorrt
    from torch_tensorrt.dynamo import _settings, lowering
    from torch_tensorrt.dynamo.conversion import (
        DYNAMO_CONVERTERS,
        TRTInterpreter,
        aten_ops_converters,
        converter_utils,
    )
    from torch_tensorrt.dynamo.lowering import _decompositions
    from torch_tensorrt.dynamo.partitioning._adjacency_partitioner import TRTPartitioner
    from torch_tensorrt.dynamo.runtime import _serialized_engine_layout as _layout

Input: Any = torch_tensorrt.Input
VERSIONS = {NAME: trt.__version__, "torch_tensorrt": torch_tensorrt.__version__}
PLAN_FIELD = int(_layout.ENGINE_IDX)
_TRT_LOG = "torch_tensorrt [TensorRT Conversion Context]"
# torch_tensorrt refuses to cast an input straight to an output. `_Converter` makes that safe.
aten_ops_converters.is_only_operator_on_placeholder = lambda *_: False


class ConversionError(ExportError):
    """A converter accepted an operator, and then failed on its arguments."""

    def __init__(self, message: str, operator: str | None) -> None:
        super().__init__(message)
        self.operator = operator


def settings(**fields: Any) -> Any:
    result = _settings.CompilationSettings(
        device=torch_tensorrt.Device(gpu_id=0),
        # If left on, this swaps any attention mask for a causal one.
        attn_bias_is_causal=False,
        **fields,
    )
    DYNAMO_CONVERTERS.set_compilation_settings(result)
    return result


def decompose(program: torch.export.ExportedProgram, settings: Any) -> torch.export.ExportedProgram:
    """Returns the program in the operators that have converters, with its weights on the CPU."""
    table = lowering.get_decompositions(
        decompose_attention=settings.decompose_attention, use_fp32_acc=settings.use_fp32_acc
    )
    with mock.patch.object(_decompositions, "default_device", lambda: torch.device("cpu")):
        program = lowering.pre_export_lowering(program, settings)
        program = program.run_decompositions(with_fixes(table))
    return program


def lower(program: torch.export.ExportedProgram, settings: Any) -> torch.fx.GraphModule:
    """Returns the module of a decomposed program, after torch_tensorrt's own graph passes."""
    module: torch.fx.GraphModule = program.module(check_guards=False)
    module = lowering.post_lowering(module, settings)
    module.graph.set_codegen(torch.fx.graph.CodeGen())
    module.graph.eliminate_dead_code()
    module.recompile()
    for node in module.graph.nodes:
        # Otherwise an engine would write into an input that looks like a KV cache.
        node.meta["_trt_no_kv_alias"] = True
    return module


def has_converter(node: torch.fx.Node) -> bool:
    """Whether a converter exists, and its output size is known before the engine runs."""
    found = DYNAMO_CONVERTERS.get(node)
    return bool(found) and not found[2].get("requires_output_allocator")


def split(
    module: torch.fx.GraphModule, is_supported: Callable[[torch.fx.Node], bool], min_block_size: int
) -> tuple[torch.fx.GraphModule, list[str]]:
    """Returns the partitioned module, and the names of the children that become engines."""
    support = torch.fx.passes.operator_support.create_op_support(
        lambda _, node: node.op == "get_attr" or is_supported(node)
    )
    partitioner = TRTPartitioner(module, support, min_block_size=min_block_size, skip_fusion=True)
    result: torch.fx.GraphModule = partitioner.partition_graph()
    called = [node.target for node in result.graph.nodes if node.op == "call_module"]
    return result, [name for name in called if name.startswith("_run_on_acc")]


class _Converter(TRTInterpreter):  # type: ignore[misc]
    def run_node(self, node: torch.fx.Node) -> Any:
        self.extra_traceback = False
        try:
            return self._with_fixed_lengths(super().run_node(node), node.meta.get("val"))
        except Exception as error:
            node = node.all_input_nodes[0] if node.target is operator.getitem else node
            culprit = origin_of(node) if node.op != "output" else "a result"
            raise ConversionError(
                f"torch_tensorrt cannot convert {culprit}. With `require_full_compilation = False`"
                ", such an operator stays in torch",
                str(node.target) if node.op == "call_function" else None,
            ) from error

    def _with_fixed_lengths(self, result: Any, traced: Any) -> Any:
        """Restates the lengths that TensorRT lost track of. Attention and scatters need them."""
        if not isinstance(result, trt.ITensor) or not isinstance(traced, torch.Tensor):
            return result
        fixed = [each if isinstance(each, int) else 0 for each in traced.shape]  # 0 keeps a length.
        known = list(result.shape)
        if len(known) != len(fixed) or not any(
            x < 0 < y for x, y in zip(known, fixed, strict=True)
        ):
            return result
        layer = self.ctx.net.add_shuffle(result)
        layer.reshape_dims = fixed
        return layer.get_output(0)

    def output(self, target: str, args: Any, kwargs: Any) -> Any:
        """Marks the outputs. The base class drops a repeated one, and gives a scalar an axis."""
        nodes = torch.utils._pytree.tree_leaves(self.module.graph.output_node().args)
        distinct: list[Any] = []
        for node, each in zip(nodes, torch.utils._pytree.tree_leaves(args), strict=True):
            tensor = converter_utils.get_trt_tensor(self.ctx, each, f"result{len(distinct)}")
            if getattr(node.meta["val"], "ndim", None) == 0 and len(tensor.shape):
                layer = self.ctx.net.add_shuffle(tensor)
                layer.reshape_dims = ()
            else:
                layer = self.ctx.net.add_identity(tensor)
            distinct.append(layer.get_output(0))
        return super().output(target, (distinct,), kwargs)


def convert(
    module: torch.fx.GraphModule,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, torch.dtype],
    settings: Any,
) -> tuple[Any, Any, Any, Any]:
    """Returns TensorRT's builder, network and configuration, and what keeps the weights alive."""
    converter = _Converter(
        module,
        list(inputs.values()),
        list(outputs.values()),
        settings,
        input_binding_names=list(inputs),
        output_binding_names=list(outputs),
    )
    converter._construct_trt_network_def()
    return converter.builder, converter.ctx.net, converter._populate_trt_builder_config(), converter


def engine_fields(inputs: Sequence[str], outputs: Sequence[str], arch: int) -> list[str]:
    """Returns the constructor arguments of `torch.classes.tensorrt.Engine`, except the plan."""
    fields = {
        _layout.ABI_TARGET_IDX: _layout.ABI_VERSION,
        _layout.NAME_IDX: "engine",
        _layout.DEVICE_IDX: f"0%{arch // 10}%{arch % 10}%{int(trt.DeviceType.GPU)}%any",
        _layout.INPUT_BINDING_NAMES_IDX: _layout.serialize_binding_names(inputs),
        _layout.OUTPUT_BINDING_NAMES_IDX: _layout.serialize_binding_names(outputs),
        # With this the runtime uses the current device, whatever the name and number above.
        _layout.HW_COMPATIBLE_IDX: "1",
        _layout.TARGET_PLATFORM_IDX: "linux_x86_64",
        _layout.REQUIRES_OUTPUT_ALLOCATOR_IDX: "0",
        _layout.RESOURCE_ALLOCATION_STRATEGY_IDX: "0",
        _layout.REQUIRES_NATIVE_MULTIDEVICE_IDX: "0",
    }
    return [fields.get(index, "") for index in range(_layout.SERIALIZATION_LEN)]


@contextlib.contextmanager
def capture_errors() -> Iterator[list[str]]:
    """Yields a list that is filled on exit with the errors that the builder logged."""
    handler, logger = logging.handlers.BufferingHandler(1000), logging.getLogger(_TRT_LOG)
    handler.setLevel(logging.ERROR)
    logger.addHandler(handler)
    errors: list[str] = []
    try:
        yield errors
    finally:
        logger.removeHandler(handler)
        errors += [record.getMessage() for record in handler.buffer]
