"""Emits a list of calls as the body of a Relax function."""

from typing import Any

import sympy
from tvm import relax, tirx

from torch_kernels.dtypes import storage_dtype
from torch_kernels.ir.control_flow import Block, Choice, Loop
from torch_kernels.ir.expr import type_name
from torch_kernels.ir.in_place import InPlace
from torch_kernels.ir.kernel import Buffer
from torch_kernels.ir.method import Call
from torch_kernels.ir.sizes import Size, is_static, to_tir

_CPU = 1  # DLPack's device type.
# Relax loops only by recursion, and each call takes native stack. So a loop is a binary tree of
# calls, with one step in each node. Shallow trees come first, since they are quicker to leave.
_TREE_DEPTHS = (3, 7, 15, 48)


class Scope:
    """The Relax variables that hold one function's buffers and symbols."""

    def __init__(self, builder: Any, lengths: dict[Size, Any], symbols: dict[Size, Any]) -> None:
        self._builder, self._lengths, self._symbols = builder, lengths, symbols
        self.buffers: dict[Buffer, Any] = {}  # Each is a tensor with one axis.

    def size(self, expr: Size) -> Any:
        return (
            self._lengths[expr]
            if expr in self._lengths
            else to_tir(expr, self._symbols.__getitem__)
        )

    def emit(self, kernels: InPlace, *, is_method: bool = False) -> None:
        self.buffers |= {new: self.buffers[old] for new, old in kernels.buffers.items()}
        # A GPU's checks come last, since each copy waits for it, and kernels are safe without them.
        # That no longer holds once a size depends on values.
        is_straight = is_method and all(
            isinstance(x.function, tirx.PrimFunc) for x in kernels.calls
        )
        for call in sorted(kernels.calls, key=lambda each: is_straight and each.on_host):
            if call.defines is not None:
                self._define(call.defines, self.buffers[call.inputs[0]])
            elif isinstance(call.function, Choice):
                self._choose(call, call.function)
            elif isinstance(call.function, Loop) and call.function.kernel:
                self._call_kernel(call.function.kernel)
            elif isinstance(call.function, Loop):
                self._loop(call, call.function)
            else:
                self._call_kernel(call)

    def _call_kernel(self, call: Call) -> None:
        builder = self._builder
        function = (
            call.function.with_attr("tirx.is_host_func", True) if call.on_host else call.function
        )
        kernel = builder.add_func(function, f"kernel_{call.name}")
        inputs = [
            self.buffers[x] if isinstance(x, Buffer) else self._lengths.get(x, self._symbols[x])
            for x in call.inputs
        ]
        if call.on_host:
            builder.emit(kernel(*(builder.emit(_on_host(each)) for each in inputs)))
        elif call.outputs[0] in self.buffers:  # It updates a buffer that exists.
            (updated,) = call.outputs
            builder.emit(kernel(*inputs, self.buffers[updated]))
        else:
            made = builder.emit(
                relax.call_tir(kernel, inputs, list(map(self._allocation, call.outputs)))
            )
            for number, each in enumerate(call.outputs):
                self.buffers[each] = builder.emit(made[number]) if len(call.outputs) > 1 else made

    def _allocation(self, buffer: Buffer) -> Any:
        length = self.size(buffer.length)
        if not is_static(buffer.length):
            # TVM's pool keeps a block of each size that it sees, so this rounds up to a power of 2.
            bits = 64 - tirx.clz(tirx.max(length, 2) - 1)
            length = tirx.shift_left(tirx.IntImm("int64", 1), tirx.Cast("int64", bits))
        return relax.TensorType([length], type_name(storage_dtype(buffer.dtype)))

    def _define(self, symbol: sympy.Symbol, tensor: Any) -> None:
        self._symbols[symbol] = tirx.Var(f"number{len(self._symbols)}", "int64")
        shape = relax.call_pure_packed(
            "vm.builtin.tensor_to_shape", tensor, ty_args=relax.ShapeType(ndim=1)
        )
        self._builder.match_cast(
            self._builder.emit(shape), relax.ShapeType([self._symbols[symbol]])
        )

    def _function(self, call: Call, block: Block) -> Any:
        """Adds a function from what `_environment` returns to the block's results."""
        builder, environment = self._builder, relax.Var("environment", relax.AnyType())
        symbols = {
            x: tirx.Var(f"size{n}", "int64")
            for n, x in enumerate(call.inputs)
            if not isinstance(x, Buffer)
        }
        buffers = [each for each in call.inputs if isinstance(each, Buffer)]
        types = [relax.ShapeType(list(symbols.values())), *map(_tensor_type, buffers)]
        inner = Scope(builder, {}, symbols)
        with builder.function(builder.get_unique_name("block"), [environment], private=True):
            given = builder.match_cast(environment, relax.TupleType(types))
            inner.buffers = {x: builder.emit(given[n]) for n, x in enumerate(buffers, 1)}
            inner.emit(block.kernels)
            return builder.emit_func_output(relax.Tuple([inner.buffers[x] for x in block.results]))

    def _environment(self, call: Call) -> Any:
        sizes = [self._symbols[each] for each in call.inputs if not isinstance(each, Buffer)]
        tensors = [self.buffers[each] for each in call.inputs if isinstance(each, Buffer)]
        return self._builder.emit(relax.Tuple([relax.ShapeExpr(sizes), *tensors]))

    def _choose(self, call: Call, choice: Choice) -> None:
        environment = self._environment(call)
        first, second = (self._function(call, each)(environment) for each in choice.branches)
        results = self._builder.emit(relax.If(self.buffers[choice.test], first, second))
        for number, each in enumerate(call.outputs):
            self.buffers[each] = self._builder.emit(results[number])

    def _loop(self, call: Call, loop: Loop) -> None:
        builder, depth = self._builder, tirx.Var("depth", "int64")
        step = self._function(call, loop.body)
        parameters = [
            relax.Var("depth", relax.ShapeType([depth])),
            relax.Var("test", _tensor_type(loop.test)),
            relax.Var("environment", relax.AnyType()),
        ]
        _, test, environment = parameters
        declared = relax.Function.create_empty(parameters, relax.AnyType())
        tree = builder.add_func(declared.with_attr("step", step), builder.get_unique_name("loop"))
        # Nothing reads the results, but the virtual machine needs each call to have one.
        subtrees = [tree(relax.ShapeExpr([depth - 1]), test, environment) for _ in range(2)]
        deeper = relax.If(relax.prim_value(depth > 0), relax.Tuple(subtrees), test)
        body = relax.If(test, relax.Tuple([step(environment), deeper]), test)
        builder.update_func(
            tree, builder.normalize(relax.Function(parameters, body, relax.AnyType()))
        )
        environment = self._environment(call)
        for each in _TREE_DEPTHS:
            builder.emit(tree(relax.ShapeExpr([each]), self.buffers[loop.test], environment))


def _tensor_type(buffer: Buffer) -> Any:
    return relax.TensorType(dtype=type_name(storage_dtype(buffer.dtype)), ndim=1)


def _on_host(tensor: Any) -> Any:
    return relax.call_pure_packed("vm.builtin.to_device", tensor, _CPU, 0, ty_args=tensor.ty)
