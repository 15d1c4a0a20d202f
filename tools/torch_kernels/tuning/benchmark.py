"""Compiles one task alone, checks its result, and times it."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import tvm
import tvm_ffi
from torch.utils import _pytree as pytree

from torch_kernels.cpu.target import CpuTarget
from torch_kernels.dtypes import storage_dtype
from torch_kernels.errors import KernelError
from torch_kernels.ir import Buffer, Method, Value
from torch_kernels.ir.in_place import InPlace, live_calls
from torch_kernels.ir.module import Module
from torch_kernels.ir.schedules import Options, Schedule, Scheduler, Task, TensorInfo
from torch_kernels.ir.sizes import Ranges, prod, symbols_in
from torch_kernels.ops.registry import lower_operator
from torch_kernels.weight_plan import WeightPlan, evaluate

_MOST_BYTES_OF_COPIES = 2**26
_MOST_COPIES = 32

Run = Callable[[], Any]


class Benchmark:
    def __init__(
        self, target: CpuTarget, options: Options, compiler: str, scratch: Path, model_bytes: int
    ) -> None:
        self.target, self._options = target, options
        self._compiler, self._scratch = compiler, scratch
        self._model_bytes = min(model_bytes, _MOST_BYTES_OF_COPIES)

    def build(self, task: Task, schedule: Schedule) -> Run:
        """Returns a function that runs the task. Every schedule of a task gets the same data."""
        scheduler = Scheduler(self.target, self._options, {task.name: schedule})
        method = Method(Ranges(task.ranges.symbols), WeightPlan(), scheduler)
        method.keeps_float = lambda _: task.keeps_float
        generator = torch.Generator().manual_seed(0)
        inputs: dict[Buffer, torch.Tensor] = {}
        weights: dict[str, torch.Tensor] = {}

        def supply(tensor: TensorInfo) -> Value:
            data = _random(tensor.typical(task.ranges), generator)
            if tensor.is_weight:
                weights[name := str(len(weights))] = data
                return method.weight(method.weight_plan.read(name, tensor.shape, tensor.dtype))
            inputs[buffer := Buffer(tensor.dtype, prod(tensor.shape))] = data.flatten()
            return Value.in_buffer(buffer, tensor.shape, tensor.order)

        args, kwargs = pytree.tree_map_only(TensorInfo, supply, (task.args, task.kwargs))
        result = lower_operator(method, task.operator, task.result, args, kwargs)
        # Any order would do, but all schedules must agree on it.
        result = method.contiguous(result, method.order(result))
        assert list(scheduler.tasks) == [task.name] and scheduler.tasks[task.name].allows(schedule)
        assert result.buffer
        calls = live_calls(method.calls, [result.buffer])
        # The task is timed with dynamic sizes, as it will run. Each is the length of an argument.
        lengths = [each.length for each in (*inputs, result.buffer)]
        needed = [x for call in calls for x in call.needs() if not isinstance(x, Buffer)]
        sizes = {
            Buffer(torch.uint8, each): torch.empty(task.ranges.typical(each), dtype=torch.uint8)
            for each in symbols_in(*lengths, *needed)
        }
        module, inputs = Module(), sizes | inputs
        ends = [(each, [each.length]) for each in [*inputs, result.buffer]]
        used = module.add("task", ends[:-1], InPlace(calls, {}, False), ends[-1:])
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        self.target.export(module, self._compiler, folder, folder / "task.so")
        library = tvm.runtime.load_module(str(folder / "task.so"))
        function = tvm.relax.VirtualMachine(library, tvm.cpu(), memory_cfg="pooled")["task"]
        given = list(map(tvm_ffi.from_dlpack, inputs.values()))

        # In the model, other weights evict these between calls. Rotating copies imitates that.
        steps = method.weight_plan.steps
        packed = [evaluate(steps, each.step, weights.__getitem__).flatten() for each in used]
        copies = self._model_bytes // max(sum(each.nbytes for each in packed), 1)
        sets = [
            [tvm_ffi.from_dlpack(each.view(storage_dtype(each.dtype)).clone()) for each in packed]
            for _ in range(min(max(copies, 1), _MOST_COPIES))
        ]
        rotation = itertools.cycle(sets)
        return lambda: function(*given, *next(rotation))[0]


def median_seconds(
    calls: Mapping[str, Callable[[], object]], *, rounds: int, repeats: int
) -> dict[str, float]:
    """Returns each call's median time. They take turns, so that machine noise affects all alike."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()  # This warms the caches, which hold the last candidate's data.
            for _ in range(repeats):
                start = time.perf_counter()
                call()
                samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}


def require_same_result(task: Task, schedule: Schedule, run: Run, default: Run) -> None:
    got, wanted = (torch.from_dlpack(each()).double() for each in (run, default))
    # Sums in another order round differently, and a half type may then round the other way.
    tolerance = 1e-4 if task.result.dtype.itemsize > 2 else 1e-2
    if not (got - wanted).abs().max() <= tolerance * wanted.abs().max():
        raise KernelError(
            f"The schedule {schedule} changes the result of {task.name}.\n"
            "That is a bug in rules_torch_export. Please report it."
        )


def _random(tensor: TensorInfo, generator: torch.Generator) -> torch.Tensor:
    if tensor.dtype.is_floating_point:
        return torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype)
    return torch.randint(2, tensor.shape, generator=generator).to(tensor.dtype)
