"""Joins the kernels of all methods into one module of Relax, TVM's graph IR, and compiles it."""

import functools
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
import tvm
from tvm import relax, tirx

from torch_kernels.dtypes import storage_dtype
from torch_kernels.errors import KernelError
from torch_kernels.ir.expr import type_name
from torch_kernels.ir.in_place import InPlace
from torch_kernels.ir.kernel import IS_KERNEL, Buffer
from torch_kernels.ir.scope import Scope
from torch_kernels.ir.sizes import Size, is_static
from torch_kernels.ir.values import Weight

Tensor = tuple[Buffer, Sequence[Size]]  # A function's argument or result, which is row-major.
_TIR_PIPELINE = "torch_kernels"


class Module:
    def __init__(self) -> None:
        self._builder = relax.BlockBuilder()

    def add(
        self, name: str, arguments: Sequence[Tensor], kernels: InPlace, results: Sequence[Tensor]
    ) -> list[Weight]:
        """Adds a function. Returns the weights that it takes after `arguments`."""
        builder = self._builder
        used = [each for call in kernels.calls for each in call.inputs]
        weights = list(dict.fromkeys(each for each in used if isinstance(each, Weight)))
        scope = Scope(builder, *_variables([shape for _, shape in arguments]))

        def parameter(name: str, shape: Sequence[Size], dtype: torch.dtype) -> Any:
            return relax.Var(name, relax.TensorType(list(map(scope.size, shape)), type_name(dtype)))

        def view(tensor: Any, shape: Sequence[Size], dtype: torch.dtype) -> Any:
            viewed = relax.op.memory.view(tensor, list(map(scope.size, shape)), type_name(dtype))
            return builder.emit(viewed)

        given = [
            parameter(f"argument{number}", shape, buffer.dtype)
            for number, (buffer, shape) in enumerate(arguments)
        ]
        scope.buffers |= {
            each: parameter(f"weight{each.step}", [each.length], storage_dtype(each.dtype))
            for each in weights
        }
        with builder.function(name, [*given, *scope.buffers.values()]):
            for (buffer, _), variable in zip(arguments, given, strict=True):
                scope.buffers[buffer] = view(variable, [buffer.length], storage_dtype(buffer.dtype))
            scope.emit(kernels, is_method=True)
            # State in its old memory comes back as it is. A view would keep each earlier one alive.
            same = {buffer: each for (buffer, _), each in zip(arguments, given, strict=True)}
            same |= {buffer: same[argument] for buffer, argument in kernels.buffers.items()}
            views = [
                same[buffer] if buffer in same else view(scope.buffers[buffer], shape, buffer.dtype)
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


def _variables(shapes: Sequence[Sequence[Size]]) -> tuple[dict[Size, Any], dict[Size, Any]]:
    """Returns TIR for the symbolic axis lengths, and for the dims' symbols that they hold.

    Relax binds a variable only to a whole axis, but an axis may be `2 * batch + 1`.
    """
    lengths: dict[Size, Any] = {}
    symbols: dict[Size, Any] = {}
    for length in (length for shape in shapes for length in shape if not is_static(length)):
        for symbol in length.free_symbols - symbols.keys():
            offset, scale = length.xreplace({symbol: sympy.Integer(0)}), length.coeff(symbol)
            if not is_static(offset, scale) or scale <= 0:
                raise KernelError(f"TVM cannot take an axis of length {length}. Pin its dim.")
            lengths[length] = tirx.Var(f"length{len(lengths)}", "int64")
            symbols[symbol] = tirx.floordiv(lengths[length] - int(offset), int(scale))
    return lengths, symbols
