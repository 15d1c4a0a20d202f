"""Joins methods' kernels into one Relax module, and has TVM compile it."""

import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch
import tvm
from tvm import relax, tirx

from torch_exporter.backends.tvm.codegen.elements import type_name
from torch_exporter.backends.tvm.codegen.kernel import IS_KERNEL, Buffer
from torch_exporter.backends.tvm.codegen.method import Call
from torch_exporter.backends.tvm.codegen.sizes import Size, is_fixed, to_tir
from torch_exporter.backends.tvm.codegen.values import Weight
from torch_exporter.backends.tvm.layout import stored_as
from torch_exporter.errors import ExportError
from torch_exporter.hardware import cpu_level

Tensor = tuple[Buffer, Sequence[Size]]  # At a function's boundary, where tensors are row-major.
_TIR_PIPELINE = "torch_exporter"
_CPU = 1  # DLPack's number for it.


class Module:
    def __init__(self) -> None:
        self._builder = relax.BlockBuilder()

    def add(
        self,
        name: str,
        arguments: Sequence[Tensor],
        calls: Sequence[Call],
        results: Sequence[Tensor],
    ) -> list[Weight]:
        """Adds a function. It takes the weights that this returns, after `arguments`."""
        builder = self._builder
        calls = _needed(calls, [buffer for buffer, _ in results])
        used = [each for call in calls for each in call.inputs]
        weights = list(dict.fromkeys(each for each in used if isinstance(each, Weight)))
        lengths, symbols = _variables([shape for _, shape in arguments])

        def size(expr: Size) -> Any:
            return lengths[expr] if expr in lengths else to_tir(expr, symbols.__getitem__)

        def parameter(name: str, shape: Sequence[Size], dtype: torch.dtype) -> Any:
            return relax.Var(name, relax.TensorType(list(map(size, shape)), type_name(dtype)))

        def view(tensor: Any, shape: Sequence[Size], dtype: torch.dtype) -> Any:
            viewed = relax.op.memory.view(tensor, list(map(size, shape)), type_name(dtype))
            return builder.emit(viewed)

        given = [
            parameter(f"argument{number}", shape, buffer.dtype)
            for number, (buffer, shape) in enumerate(arguments)
        ]
        flat: dict[Buffer, Any] = {
            each: parameter(f"weight{each.step}", [each.length], stored_as(each.dtype))
            for each in weights
        }
        with builder.function(name, [*given, *flat.values()]):
            for (buffer, _), variable in zip(arguments, given, strict=True):
                flat[buffer] = view(variable, [buffer.length], stored_as(buffer.dtype))
            for call in (each for each in calls if not each.on_host):
                kernel = builder.add_func(call.function, f"kernel_{call.name}")
                inputs = [flat[x] if isinstance(x, Buffer) else size(x) for x in call.inputs]
                types = [
                    relax.TensorType(
                        [size(each.length) if is_fixed(each.length) else _room(size(each.length))],
                        type_name(stored_as(each.dtype)),
                    )
                    for each in call.outputs
                ]
                made = builder.emit(relax.call_tir(kernel, inputs, types))
                for number, each in enumerate(call.outputs):
                    flat[each] = builder.emit(made[number]) if len(types) > 1 else made
            # Last, since each copy waits for the GPU. No kernel relies on a check for its safety.
            for call in (each for each in calls if each.on_host):
                host_function = call.function.with_attr("tirx.is_host_func", True)
                kernel = builder.add_func(host_function, f"kernel_{call.name}")
                copies = [builder.emit(_on_host(flat[x])) for x in call.inputs]
                builder.emit(kernel(*copies))
            # State that is only read comes back as it is. A view would keep each earlier one alive.
            unchanged = {buffer: each for (buffer, _), each in zip(arguments, given, strict=True)}
            views = [
                unchanged[buffer]
                if buffer in unchanged
                else view(flat[buffer], shape, buffer.dtype)
                for buffer, shape in results
            ]
            builder.emit_func_output(relax.Tuple(views))
        return weights

    @functools.cached_property
    def ir(self) -> Any:
        return self._builder.finalize()

    def build(self, target: Any) -> Any:
        """Returns a VMExecutable."""
        passes = relax.transform
        pipeline = [
            passes.ToNonDataflow(),
            passes.RemovePurityChecking(),
            passes.CallTIRRewrite(),
            passes.StaticPlanBlockMemory(),
            passes.LowerAllocTensor(),
            passes.KillAfterLastUse(),
            passes.LowerRuntimeBuiltin(),
            passes.ComputePrimValue(),
            passes.VMShapeLower(),
            tvm.transform.module_pass(_with_sizes_in_order, opt_level=0),
            passes.AttachGlobalSymbol(),
        ]
        sequence = tvm.transform.Sequential(pipeline)
        return relax.build(self.ir, target, relax_pipeline=sequence, tir_pipeline=_TIR_PIPELINE)


def target(cpu: str) -> Any:
    level = cpu_level(cpu)
    triple = f"{level.architecture}-linux-gnu"
    details = {"mcpu": level.march} | (
        {"mattr": level.llvm_attributes} if level.llvm_attributes else {}
    )
    return tvm.target.Target({"kind": "llvm", "mtriple": triple, **details})


def _tir_pipeline() -> tuple[Any, Any, Any]:
    """Kernels come scheduled, flat and lowered.

    The stock passes would narrow their offsets to 32 bits, fold floats, and fail on vector masks.
    """
    passes = tirx.transform

    def lower(module: Any) -> Any:
        of_relax = passes.Filter(lambda function: IS_KERNEL not in function.attrs)(module)
        module.update(passes.LowerIntrin()(passes.FlattenBuffer()(of_relax)))
        return passes.MakePackedAPI()(passes.SplitHostDevice()(module))

    return lower, passes.LowerTVMBuiltin, lambda: tvm.transform.Sequential([])


tirx.compilation_pipeline.register_tir_pipeline(_TIR_PIPELINE, _tir_pipeline)


def _with_sizes_in_order(module: Any, _context: Any) -> Any:
    """TVM computes sizes in the order of their addresses in memory, which differs between runs."""
    for variable, function in module.functions_items():
        if variable.name_hint.startswith("shape_func") and isinstance(function.body, tirx.SeqStmt):
            stores = sorted(function.body.seq, key=lambda store: int(store.indices[0]))
            module[variable] = function.with_body(tirx.SeqStmt(stores))
    return module


def _on_host(tensor: Any) -> Any:
    return relax.call_pure_packed("vm.builtin.to_device", tensor, _CPU, 0, ty_args=tensor.ty)


def _needed(calls: Sequence[Call], results: Sequence[Buffer]) -> list[Call]:
    wanted: set[Any] = set(results)
    kept = []
    for call in reversed(calls):
        if call.is_check or wanted.intersection(call.outputs):
            wanted.update(call.inputs)
            kept.append(call)
    return kept[::-1]


def _variables(shapes: Sequence[Sequence[Size]]) -> tuple[dict[Size, Any], dict[Size, Any]]:
    """Relax learns a variable only from a whole axis, but an axis may be `2 * batch + 1`."""
    lengths: dict[Size, Any] = {}
    symbols: dict[Size, Any] = {}
    for length in (length for shape in shapes for length in shape if not is_fixed(length)):
        (symbol,) = length.free_symbols
        if symbol not in symbols:
            offset, scale = length.xreplace({symbol: sympy.Integer(0)}), length.coeff(symbol)
            if not is_fixed(offset, scale) or scale <= 0:
                raise ExportError(f"TVM cannot take an axis of length {length}. Pin its dim.")
            lengths[length] = tirx.Var(f"length{len(lengths)}", "int64")
            symbols[symbol] = tirx.floordiv(lengths[length] - int(offset), int(scale))
    return lengths, symbols


def _room(length: Any) -> Any:
    """The next power of two. TVM's pool keeps blocks of every size that it was ever asked for."""
    bits = 64 - tirx.clz(tirx.max(length, 2) - 1)
    return tirx.shift_left(tirx.IntImm("int64", 1), tirx.Cast("int64", bits))
