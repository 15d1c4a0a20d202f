"""Collects one method's kernels, and decides which values are fused and which are stored."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.utils import _pytree as pytree
from tvm import tirx

from torch_kernels.dtypes import compute_dtype
from torch_kernels.ir.expr import Expr
from torch_kernels.ir.kernel import Buffer, Kernel
from torch_kernels.ir.schedules import Scheduler
from torch_kernels.ir.sizes import (
    Index,
    Ranges,
    Size,
    broadcast_shape,
    is_static,
    symbols_in,
    try_int,
)
from torch_kernels.ir.values import Compute, LoopNest, Value, Weight, broadcast_index, dense
from torch_kernels.tied_weights import Panels
from torch_kernels.weight_plan import Step, WeightPlan

EXPENSIVE = 16  # The cost of a function such as exp.
_MOST_RECOMPUTED_COST = 4  # A lazy value up to this cost is recomputed wherever it is read.
_MOST_FUSED_COST = 100  # Fusion stops here, so that no expression grows without bound.


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    name: str
    function: Any  # The kernel as a TIR function, or one of the classes of control_flow.py.
    inputs: list[Buffer | sympy.Symbol]
    outputs: Sequence[Buffer]
    is_check: bool  # If so, it runs even if nothing reads its outputs.
    on_host: bool = False  # If so, it runs after all GPU calls, on copies of its inputs.
    copy_of: Buffer | None = None  # The buffer that it copies whole, for a later call to update.
    defines: sympy.Symbol | None = None  # The symbol that takes the value of its one input.

    def provides(self) -> list[Any]:
        return [*self.outputs, *([] if self.defines is None else [self.defines])]

    def needs(self) -> list[Any]:
        """Returns its inputs, and the symbols in the lengths of the buffers that it allocates."""
        is_kernel = isinstance(self.function, tirx.PrimFunc)
        return [*self.inputs, *symbols_in(*(x.length for x in self.outputs if is_kernel))]


class Method:
    def __init__(
        self,
        ranges: Ranges,
        plan: WeightPlan,
        scheduler: Scheduler,
        tied: Mapping[int, Panels] | None = None,
    ) -> None:
        self.ranges, self.weight_plan, self.scheduler = ranges, plan, scheduler
        self.target, self.options = scheduler.target, scheduler.options
        self.calls: list[Call] = []
        self.operator = "copy"  # The operator that is being lowered. Kernels are named after it.
        self.location = ""  # Where that operator is in the model, for messages.
        self.submodule = ""  # The path of the model's submodule that calls that operator.
        self.keeps_float: Callable[[str], bool] = lambda _: False  # Whether `quantize` skips one.
        self.is_in_branch = False  # Whether a call may skip the kernels that are being added.
        self.blockers: list[Any] = []  # What the caller has found that cannot be lowered.
        self.state: set[Buffer | None] = set()  # The state's buffers, and their updated copies.
        self.tied = tied or {}  # Where lookups read a weight from, by its step.
        self.embedding_tables: set[int | None] = set()  # The steps that transpose quantized ones.
        self.shared: dict[Hashable, Value] = {}  # What a target computes once for many operators.
        self._weights: dict[int, Weight] = {}

    def kernel(self) -> Kernel:
        return self.target.kernel(self.ranges)

    def call(self, kernel: Kernel, *results: Value, name: str = "", check: bool = False) -> None:
        """Finishes a kernel that writes `results`. A `check` runs even if they are unused."""
        outputs = [each.buffer for each in results if each.buffer] + kernel.workspaces
        function, inputs = kernel.function(outputs)
        self.calls.append(Call(name or self.operator, function, inputs, outputs, check))

    def weight(self, step: Step) -> Value:
        example = self.weight_plan.example(step)
        buffer = Weight(example.dtype, example.numel(), step.number)
        value = Value.in_buffer(self._weights.setdefault(step.number, buffer), example.shape)
        value.step = step.number
        return value

    def precompute(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Value:
        """Returns the weight that `function` makes at link time. Each tensor must be a weight."""
        args, kwargs = pytree.tree_map_only(Value, _step_of, (args, kwargs))
        return self.weight(self.weight_plan.apply(function, *args, **kwargs))

    def order(self, value: Value) -> list[int]:
        """Returns the value's axes, from the outermost in memory."""
        strides = [abs(self.ranges.largest(stride)) for stride in value.strides()]
        return sorted(range(value.rank), key=lambda axis: -(strides[axis] or float("inf")))

    def compute(
        self,
        shape: Sequence[Size],
        dtype: torch.dtype,
        compute: Compute,
        cost: int = 1,
        order: Sequence[int] = (),
    ) -> Value:
        """Returns a lazy value whose element at each index is what `compute` returns."""
        shape = tuple(map(try_int, shape))
        return Value(shape, dtype, dense(shape, order), compute=compute, cost=cost)

    def loop_nest(
        self,
        shape: Sequence[Size],
        dtype: torch.dtype,
        loop_nest: LoopNest,
        order: Sequence[int] = (),
    ) -> Value:
        """Returns a lazy value that writes its own loops. Pointwise users fuse into those."""
        shape = tuple(map(try_int, shape))
        return Value(shape, dtype, dense(shape, order), loop_nest=loop_nest, name=self.operator)

    def map(
        self,
        function: Callable[..., Expr],
        operands: Sequence[Any],
        dtype: torch.dtype,
        *,
        inputs_as: Sequence[torch.dtype] | None = None,
        cost: int = 1,
    ) -> Value:
        """Applies `function` to each element. Operands broadcast, and may be plain numbers."""
        values = [each for each in operands if isinstance(each, Value)]
        shape = broadcast_shape([each.shape for each in values])
        whole = [each for each in values if _has_shape(each, shape)]
        for each in values:
            if each not in whole:
                self.reusable(each)
            elif each.cost > _MOST_FUSED_COST:
                self.materialize(each)
        epilogue_of = next((each.producer for each in whole if each.producer), None)
        for each in whole:
            if each.producer not in (None, epilogue_of):
                self.materialize(each)
        types = inputs_as or [compute_dtype(dtype)] * len(operands)

        def compute(kernel: Kernel, index: Index) -> Expr:
            def read(operand: Any, wanted: torch.dtype) -> Expr:
                if not isinstance(operand, Value):
                    return kernel.number(operand, wanted)
                own = index if operand in whole else broadcast_index(operand.shape, index)
                return operand.load(kernel, own).to(wanted)

            return function(*(read(*pair) for pair in zip(operands, types, strict=True))).to(dtype)

        leader = epilogue_of or next(filter(_has_no_broadcast_axis, whole), None)
        cost += sum(each.cost for each in values)
        result = self.compute(shape, dtype, compute, cost, self.order(leader) if leader else ())
        result.epilogue_of = epilogue_of
        return result

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        if value.dtype is dtype:
            return value
        result = self.map(lambda x: x, [value], dtype, inputs_as=[dtype])
        result.copied_from = value.origin if dtype is compute_dtype(value.dtype) else None
        return result

    def readable(self, value: Value) -> Value:
        """Returns the value, stored if need be so that any kernel can read it at any index."""
        return self.materialize(value) if value.producer else value

    def reusable(self, value: Value) -> Value:
        """Returns the value, stored unless its elements are cheap to compute many times."""
        is_expensive = value.producer or value.cost > _MOST_RECOMPUTED_COST
        return self.materialize(value) if is_expensive else value

    def materialize(self, value: Value) -> Value:
        """Stores the value in a buffer. It changes in place, so that all its users read that."""
        if not value.buffer:
            copy = self.copy(value, self.order(value))
            value.buffer, value.address, value.cost = copy.buffer, copy.address, 0
        return value

    def padded_if_empty(self, value: Value) -> Value:
        """Pads each axis that may be empty by one, so that reading index 0 stays in bounds."""
        if value.numel == 0 or not any(map(self.ranges.may_be_zero, value.shape)):
            return value
        shape = [length + int(self.ranges.may_be_zero(length)) for length in value.shape]
        padded, kernel = Value.allocate(value.dtype, shape), self.kernel()
        padded.shape = value.shape
        self.write(kernel, value, padded)
        self.call(kernel, padded, name="elementwise")
        return padded

    def contiguous(self, value: Value, order: Sequence[int] = ()) -> Value:
        """Returns the same elements, packed in memory with their axes in that order."""
        order = order or range(value.rank)
        if value.buffer and value.is_dense(order):
            return value
        if value.is_weight:
            packed = self.precompute(torch.ops.aten.permute.default, value, list(order))
            assert packed.buffer
            return Value.in_buffer(packed.buffer, value.shape, order)
        return self.copy(value, order)

    def copy(self, value: Value, order: Sequence[int]) -> Value:
        """Writes the value to a new buffer, in a new kernel."""
        result, kernel = Value.allocate(value.dtype, value.shape, order), self.kernel()
        name = value.producer.name if value.producer else "elementwise"
        self.write(kernel, value, result)
        self.call(kernel, result, name=name)
        return result

    def unaliased(self, value: Value, order: Sequence[int], taken: set[Buffer | None]) -> Value:
        """Returns the value as a whole buffer that is neither `taken` nor a weight."""
        is_free = value.buffer not in taken and not isinstance(value.buffer, Weight)
        return value if is_free and value.is_whole_buffer(order) else self.copy(value, order)

    def copy_to_update(self, value: Value) -> Value:
        """Returns a copy that the next kernel updates. in_place.py drops it if it is of state."""
        order = self.order(value)
        if value.buffer not in self.state or not value.is_whole_buffer(order):
            return self.copy(value, range(value.rank))
        result = self.copy(value, order)
        self.calls[-1] = dataclasses.replace(self.calls[-1], copy_of=value.buffer)
        self.state.add(result.buffer)
        return result

    def overwrite(self, destination: Value, value: Value) -> Call:
        """Returns a call that copies one whole buffer over another, for the caller to place."""
        kernel = self.kernel()
        self.write(kernel, value, destination)
        self.call(kernel, destination, name="elementwise")
        return self.calls.pop()

    def write(self, kernel: Kernel, value: Value, destination: Value) -> None:
        producer = value.producer

        def finish(index: Index, element: Expr) -> None:
            assert producer
            kernel.computed[producer, *index] = element.to(producer.dtype)
            destination.store(kernel, index, value.load(kernel, index))

        if producer and producer.loop_nest and value.numel != 0:
            producer.loop_nest(kernel, finish)
        elif value.numel != 0:
            order = self.order(destination)
            # Several vectors at a time hide the latency of a function such as exp.
            is_wide = value.cost >= EXPENSIVE and is_static(*(value.shape[x] for x in order[-1:]))
            lanes = kernel.lanes * (4 if is_wide else 1)
            for index, _ in kernel.each_vector(value.shape, order, value.cost + 2, lanes):
                destination.store(kernel, index, value.load(kernel, index))
        if producer:
            # A loop nest is too expensive to run twice.
            value.buffer, value.address, value.cost = destination.buffer, destination.address, 0

    def require(self, holds: Value, message: str) -> None:
        """Fails the call unless every element is true."""
        self.target.require(self, self.readable(holds), message + self.location)


def _step_of(weight: Value) -> Step:
    assert weight.step is not None
    return Step(weight.step)


def _has_shape(value: Value, shape: Sequence[Size]) -> bool:
    """Returns whether a value that broadcasts to `shape` has that shape already."""
    return value.rank == len(shape) and all(
        (mine == 1) == (other == 1) for mine, other in zip(value.shape, shape, strict=True)
    )


def _has_no_broadcast_axis(value: Value) -> bool:
    pairs = zip(value.shape, value.strides(), strict=True)
    return all(length == 1 or stride != 0 for length, stride in pairs)
