"""Collects one method's kernels, and decides what is stored between them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from torch_exporter.backends.tvm import packing
from torch_exporter.backends.tvm.codegen import loops
from torch_exporter.backends.tvm.codegen.elements import Element, computed_as
from torch_exporter.backends.tvm.codegen.gpu_kernel import GpuKernel
from torch_exporter.backends.tvm.codegen.kernel import Buffer, Kernel, Variable
from torch_exporter.backends.tvm.codegen.sizes import Index, Ranges, Size, plain, product, same
from torch_exporter.backends.tvm.codegen.values import (
    Formula,
    Nest,
    Value,
    Weight,
    broadcast_index,
    dense,
)
from torch_exporter.backends.tvm.recipe import Recipe, Step
from torch_exporter.backends.tvm.schedules import Scheduler

CHEAP = 4  # A formula that costs no more is computed again wherever it is needed.
_LONGEST_FORMULA = 100


@dataclasses.dataclass(frozen=True)
class Call:
    name: str
    function: Any
    inputs: list[Buffer | sympy.Symbol]
    outputs: Sequence[Buffer]
    is_check: bool
    on_host: bool = False  # On a GPU: it gets copies of its inputs, after all other calls.


class Method:
    def __init__(self, ranges: Ranges, recipe: Recipe, scheduler: Scheduler) -> None:
        self.ranges, self.recipe, self.scheduler = ranges, recipe, scheduler
        self.on_gpu = scheduler.machine.is_gpu
        self.calls: list[Call] = []
        self.operator = "copy"  # What is being translated. It names kernels.
        self.place = ""  # Where in the model that is, for messages.
        self.branch: Value | None = None  # Whether the torch.cond branch at hand is the one taken.
        self.in_bytes: dict[tuple[Value, int], Any] = {}  # What has been quantized.
        self._weights: dict[int, Weight] = {}

    def kernel(self) -> Kernel:
        if self.on_gpu:
            return GpuKernel(self.ranges)
        return Kernel(self.ranges, self.scheduler.machine.lanes)

    def call(self, kernel: Kernel, *outputs: Buffer, name: str = "", check: bool = False) -> None:
        outputs = (*outputs, *kernel.workspaces)
        function, inputs = kernel.function(outputs)
        self.calls.append(Call(name or self.operator, function, inputs, outputs, check))

    def weight(self, step: Step) -> Value:
        example = self.recipe.example(step)
        buffer = Weight(example.dtype, example.numel(), step.number)
        value = Value.stored(self._weights.setdefault(step.number, buffer), example.shape)
        value.step = step.number
        return value

    def prepared(self, function: Callable[..., Any], weight: Value, *arguments: Any) -> Value:
        """What one of the recipe's functions makes of a weight when linking."""
        assert weight.step is not None
        return self.weight(self.recipe.apply(function, Step(weight.step), *arguments))

    def as_stored(self, matrices: Value) -> Value:
        """The right side of a product, in the rule's `precision` if it is a float32 weight."""
        precision = self.scheduler.options.precision
        if not precision or matrices.step is None or matrices.dtype is not torch.float32:
            return matrices
        if matrices.shape[-2] == 1:  # As for rotary angles, where a position multiplies the error.
            return matrices
        return self.prepared(packing.narrowed, matrices, getattr(torch, precision))

    def order(self, value: Value) -> list[int]:
        """Its axes, from the outermost in memory."""
        strides = [abs(self.ranges.largest(stride)) for stride in value.strides()]
        return sorted(range(value.rank), key=lambda axis: -(strides[axis] or float("inf")))

    def formula(
        self,
        shape: Sequence[Size],
        dtype: torch.dtype,
        formula: Formula,
        cost: int = 1,
        order: Sequence[int] = (),
    ) -> Value:
        shape = tuple(map(plain, shape))
        return Value(shape, dtype, dense(shape, order), formula=formula, cost=cost)

    def nest(
        self, shape: Sequence[Size], dtype: torch.dtype, nest: Nest, order: Sequence[int] = ()
    ) -> Value:
        shape = tuple(map(plain, shape))
        return Value(shape, dtype, dense(shape, order), nest=nest, name=self.operator)

    def map(
        self,
        function: Callable[..., Element],
        operands: Sequence[Any],
        dtype: torch.dtype,
        *,
        inputs_as: Sequence[torch.dtype] | None = None,
        cost: int = 1,
    ) -> Value:
        """Applies `function` to each element. Operands broadcast, and may be plain numbers."""
        values = [each for each in operands if isinstance(each, Value)]
        shape = broadcast_shape([each.shape for each in values])
        whole = [each for each in values if is_shaped(each, shape)]
        for each in values:
            if each not in whole:
                self.cheap(each)
            elif each.cost > _LONGEST_FORMULA:
                self.store(each)
        follows = next((each.source for each in whole if each.source), None)
        for each in whole:
            if each.source not in (None, follows):
                self.store(each)
        types = inputs_as or [computed_as(dtype)] * len(operands)

        def formula(kernel: Kernel, index: Index) -> Element:
            elements = [
                each.at(kernel, index if each in whole else broadcast_index(each.shape, index)).to(
                    wanted
                )
                if isinstance(each, Value)
                else kernel.number(each, wanted)
                for each, wanted in zip(operands, types, strict=True)
            ]
            return function(*elements).to(dtype)

        leader = follows or next(filter(_is_spread_out, whole), None)
        cost += sum(each.cost for each in values)
        result = self.formula(shape, dtype, formula, cost, self.order(leader) if leader else ())
        result.follows = follows
        return result

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        if value.dtype is dtype:
            return value
        return self.map(lambda x: x, [value], dtype, inputs_as=[dtype])

    def readable(self, value: Value) -> Value:
        """So that any kernel can read it at any index."""
        return self.store(value) if value.source else value

    def cheap(self, value: Value) -> Value:
        """So that reading an element many times wastes little."""
        return self.store(value) if value.source or value.cost > CHEAP else value

    def store(self, value: Value) -> Value:
        """Puts it in memory, for all who hold it."""
        if not value.buffer:
            copy = self.copy(value, self.order(value))
            value.buffer, value.address, value.cost = copy.buffer, copy.address, 0
        return value

    def with_room(self, value: Value) -> Value:
        """So that position 0 can be read, if to no purpose, at a size where an axis is empty."""
        if value.numel == 0 or not any(map(self.ranges.may_be_zero, value.shape)):
            return value
        shape = [length + int(self.ranges.may_be_zero(length)) for length in value.shape]
        buffer, kernel = Buffer(value.dtype, product(shape)), self.kernel()
        roomy = Value(value.shape, value.dtype, dense(shape), buffer)
        self.write(kernel, value, roomy)
        self.call(kernel, buffer, name="elementwise")
        return roomy

    def in_order(self, value: Value, order: Sequence[int] = ()) -> Value:
        """The same elements, packed in memory with their axes in that order."""
        order = order or range(value.rank)
        if value.buffer and is_dense(value, order):
            return value
        if value.step is not None:
            packed = self.prepared(torch.ops.aten.permute.default, value, list(order))
            assert packed.buffer
            return Value.stored(packed.buffer, value.shape, order)
        return self.copy(value, order)

    def copy(self, value: Value, order: Sequence[int]) -> Value:
        """Runs its formula or nest in a new kernel."""
        buffer = Buffer(value.dtype, value.numel)
        result = Value.stored(buffer, value.shape, order)
        kernel, source = self.kernel(), value.source
        if value.numel == 0:
            pass
        elif source:

            def finish(index: Index, element: Element) -> None:
                kernel.known[source, *index] = element.to(source.dtype)
                result.put(kernel, index, value.at(kernel, index))

            assert source.nest
            source.nest(kernel, finish)
        else:
            self.write(kernel, value, result)
        self.call(kernel, buffer, name=source.name if source else "elementwise")
        if source and not value.buffer:
            # A nest is too dear to run twice.
            value.buffer, value.address, value.cost = buffer, result.address, 0
        return result

    def write(self, kernel: Kernel, value: Value, destination: Value) -> None:
        if value.numel != 0:
            order = self.order(destination)
            for index, _ in loops.each_vector(kernel, value.shape, order, value.cost + 2):
                destination.put(kernel, index, value.at(kernel, index))

    def require(self, holds: Value, message: str) -> None:
        """Fails the call unless every element is true."""
        if self.branch:
            holds = self.map(lambda x, taken: x | ~taken, [holds, self.branch], torch.bool)
        if self.on_gpu:
            self._require_on_host(self.readable(holds), message + self.place)
            return
        kernel, holds = self.kernel(), self.readable(holds)
        always = Variable(kernel, torch.bool, 1, True)
        with kernel.loops(holds.shape) as index:
            always.set(always.get() & holds.at(kernel, index))
        kernel.require(always.get(), message + self.place)
        self.call(kernel, Buffer(torch.uint8, 1), name="check", check=True)

    def _require_on_host(self, holds: Value, message: str) -> None:
        """A GPU's own assertion would end the process's use of it."""
        verdict, kernel = Buffer(torch.bool, 1), self.kernel()
        kernel.store(verdict, 0, kernel.number(True, torch.bool))
        with kernel.tasks(holds.shape, holds.numel) as index, kernel.when(~holds.at(kernel, index)):
            kernel.store(verdict, 0, kernel.number(False, torch.bool))
        self.call(kernel, verdict, name="check")
        host = Kernel(self.ranges, 1)
        host.require(host.load(verdict, 0), message)
        self.calls.append(Call("verdict", *host.function(()), (), is_check=True, on_host=True))


def broadcast_shape(shapes: Sequence[Sequence[Size]]) -> tuple[Size, ...]:
    rank = max(map(len, shapes), default=0)
    padded = [[*[1] * (rank - len(shape)), *shape] for shape in shapes]
    return tuple(
        functools.reduce(lambda first, second: second if first == 1 else first, lengths)
        for lengths in zip(*padded, strict=True)
    )


def is_shaped(value: Value, shape: Sequence[Size]) -> bool:
    """Given that it broadcasts to that shape."""
    return value.rank == len(shape) and all(
        (mine == 1) == (other == 1) for mine, other in zip(value.shape, shape, strict=True)
    )


def is_dense(value: Value, order: Sequence[int]) -> bool:
    wanted = Value(value.shape, value.dtype, dense(value.shape, order)).strides()
    triples = zip(value.shape, value.strides(), wanted, strict=True)
    return all(length == 1 or same(mine, other) for length, mine, other in triples)


def _is_spread_out(value: Value) -> bool:
    pairs = zip(value.shape, value.strides(), strict=True)
    return all(length == 1 or stride != 0 for length, stride in pairs)
