"""Joins the kernels of all methods into one module of Relax, TVM's graph IR, and compiles it."""

import functools
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
import tvm
from tvm import relax, tirx

from torch_kernels.dtypes import storage_dtype
from torch_kernels.errors import KernelError
from torch_kernels.ir.expr import type_name
from torch_kernels.ir.kernel import IS_KERNEL, Buffer
from torch_kernels.ir.method import Call
from torch_kernels.ir.sizes import Size, is_static, to_tir
from torch_kernels.ir.values import Weight

Tensor = tuple[Buffer, Sequence[Size]]  # A function's argument or result, which is row-major.
_TIR_PIPELINE = "torch_kernels"
_CPU = 1  # DLPack's device type.


class Module:
    def __init__(self) -> None:
        self._builder = relax.BlockBuilder()

    def add(
        self,
        name: str,
        arguments: Sequence[Tensor],
        calls: Sequence[Call],
        results: Sequence[Tensor],
        in_place: Mapping[Buffer, Buffer],
    ) -> list[Weight]:
        """Adds a function. Returns the weights that it takes after `arguments`.

        `in_place` maps each buffer that is really an argument's memory to that argument.
        """
        builder = self._builder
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

        def allocation(buffer: Buffer) -> Any:
            length = size(buffer.length)
            length = length if is_static(buffer.length) else _allocation_length(length)
            return relax.TensorType([length], type_name(storage_dtype(buffer.dtype)))

        given = [
            parameter(f"argument{number}", shape, buffer.dtype)
            for number, (buffer, shape) in enumerate(arguments)
        ]
        flat: dict[Buffer, Any] = {
            each: parameter(f"weight{each.step}", [each.length], storage_dtype(each.dtype))
            for each in weights
        }
        with builder.function(name, [*given, *flat.values()]):
            for (buffer, _), variable in zip(arguments, given, strict=True):
                flat[buffer] = view(variable, [buffer.length], storage_dtype(buffer.dtype))
            flat |= {buffer: flat[argument] for buffer, argument in in_place.items()}
            for call in (each for each in calls if not each.on_host):
                kernel = builder.add_func(call.function, f"kernel_{call.name}")
                inputs = [flat[x] if isinstance(x, Buffer) else size(x) for x in call.inputs]
                if call.outputs[0] in flat:  # It updates a buffer that exists.
                    (updated,) = call.outputs
                    builder.emit(kernel(*inputs, flat[updated]))
                    continue
                types = list(map(allocation, call.outputs))
                made = builder.emit(relax.call_tir(kernel, inputs, types))
                for number, each in enumerate(call.outputs):
                    flat[each] = builder.emit(made[number]) if len(types) > 1 else made
            # Checks come last, since each copy waits for the GPU. Kernels are safe without them.
            for call in (each for each in calls if each.on_host):
                host_function = call.function.with_attr("tirx.is_host_func", True)
                kernel = builder.add_func(host_function, f"kernel_{call.name}")
                copies = [builder.emit(_on_host(flat[x])) for x in call.inputs]
                builder.emit(kernel(*copies))
            # State in its old memory comes back as it is. A view would keep each earlier one alive.
            same = {buffer: each for (buffer, _), each in zip(arguments, given, strict=True)}
            same |= {buffer: same[argument] for buffer, argument in in_place.items()}
            views = [
                same[buffer] if buffer in same else view(flat[buffer], shape, buffer.dtype)
                for buffer, shape in results
            ]
            builder.emit_func_output(relax.Tuple(views))
        return weights

    @functools.cached_property
    def ir(self) -> Any:
        return self._builder.finalize()

    def export(
        self, target: Any, compiler: str, scratch: Path, library: Path, more: Sequence[str] = ()
    ) -> None:
        """Compiles for a TVM target, and links `library`. `more` are arguments for `compiler`."""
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
        built = relax.build(self.ir, target, relax_pipeline=sequence, tir_pipeline=_TIR_PIPELINE)
        (objects := scratch / "objects").mkdir(exist_ok=True)
        link = functools.partial(_link, compiler, more)
        built.export_library(str(library), fcompile=link, workspace_dir=str(objects))


def _link(compiler: str, more: Sequence[str], output: str, objects: Sequence[str]) -> None:
    # libgcc converts float16 for CPUs that cannot. It is linked in, so that libc is enough.
    flags = ["-shared", "-static-libgcc", "-Wl,--as-needed,-z,noexecstack,--strip-debug"]
    command = [compiler, *flags, *objects, *more, "-lm", "-o", output]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise KernelError("linking TVM's code failed") from RuntimeError(result.stderr)


def _tir_pipeline() -> tuple[Any, Any, Any]:
    """Returns the few TIR passes that our kernels need, since they come scheduled and flat.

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
    """Sorts the statements that compute sizes. TVM's order differs from run to run."""
    for variable, function in module.functions_items():
        if variable.name_hint.startswith("shape_func") and isinstance(function.body, tirx.SeqStmt):
            stores = sorted(function.body.seq, key=lambda store: int(store.indices[0]))
            module[variable] = function.with_body(tirx.SeqStmt(stores))
    return module


def _on_host(tensor: Any) -> Any:
    return relax.call_pure_packed("vm.builtin.to_device", tensor, _CPU, 0, ty_args=tensor.ty)


def _variables(shapes: Sequence[Sequence[Size]]) -> tuple[dict[Size, Any], dict[Size, Any]]:
    """Returns TIR for the symbolic axis lengths, and for the dims' symbols that they hold.

    Relax binds a variable only to a whole axis, but an axis may be `2 * batch + 1`.
    """
    lengths: dict[Size, Any] = {}
    symbols: dict[Size, Any] = {}
    for length in (length for shape in shapes for length in shape if not is_static(length)):
        (symbol,) = length.free_symbols
        if symbol not in symbols:
            offset, scale = length.xreplace({symbol: sympy.Integer(0)}), length.coeff(symbol)
            if not is_static(offset, scale) or scale <= 0:
                raise KernelError(f"TVM cannot take an axis of length {length}. Pin its dim.")
            lengths[length] = tirx.Var(f"length{len(lengths)}", "int64")
            symbols[symbol] = tirx.floordiv(lengths[length] - int(offset), int(scale))
    return lengths, symbols


def _allocation_length(length: Any) -> Any:
    """Rounds up to a power of two, since TVM's pool keeps a block of each size that it sees."""
    bits = 64 - tirx.clz(tirx.max(length, 2) - 1)
    return tirx.shift_left(tirx.IntImm("int64", 1), tirx.Cast("int64", bits))
