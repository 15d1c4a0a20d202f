"""Compiles one task alone, so that a schedule can be timed and checked."""

import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import tvm
import tvm_ffi
from torch.utils import _pytree as pytree

from torch_exporter.backends.tvm import native, translation
from torch_exporter.backends.tvm.codegen.kernel import Buffer
from torch_exporter.backends.tvm.codegen.method import Method
from torch_exporter.backends.tvm.codegen.module import Module, target
from torch_exporter.backends.tvm.codegen.sizes import Ranges, product
from torch_exporter.backends.tvm.codegen.values import Value
from torch_exporter.backends.tvm.layout import stored_as
from torch_exporter.backends.tvm.recipe import Recipe, follow
from torch_exporter.backends.tvm.schedules import Options, Schedule, Scheduler, Task
from torch_exporter.backends.tvm.translation import Described
from torch_exporter.errors import ExportError

_MOST_BYTES_OF_COPIES = 2**26
_MOST_COPIES = 32
_FUNCTION = "task"

Run = Callable[[], Any]


class Bench:
    def __init__(
        self, cpu: str, options: Options, compiler: str, scratch: Path, model_bytes: int
    ) -> None:
        self._cpu, self._options, self._compiler, self._scratch = cpu, options, compiler, scratch
        self._model_bytes = min(model_bytes, _MOST_BYTES_OF_COPIES)

    def build(self, task: Task, schedule: Schedule) -> Run:
        """Every schedule of a task gets the same data."""
        scheduler = Scheduler(self._cpu, self._options, {task.name: schedule})
        method, generator = (
            Method(Ranges({}), Recipe(), scheduler),
            torch.Generator().manual_seed(0),
        )
        inputs: dict[Buffer, torch.Tensor] = {}
        weights: dict[str, torch.Tensor] = {}

        def supply(tensor: Described) -> Value:
            data = _random(tensor, generator)
            if tensor.is_weight:
                weights[name := str(len(weights))] = data
                return method.weight(method.recipe.read(name, tensor.shape, tensor.dtype))
            inputs[buffer := Buffer(tensor.dtype, product(tensor.shape))] = data.flatten()
            return Value.stored(buffer, tensor.shape, tensor.order)

        args, kwargs = pytree.tree_map_only(Described, supply, (task.args, task.kwargs))
        result = translation.apply(method, task.operator, task.result, args, kwargs)
        # Any order would do, but all schedules must agree on it.
        result = method.in_order(result, method.order(result))
        assert list(scheduler.tasks) == [task.name] and scheduler.tasks[task.name].allows(schedule)
        assert result.buffer
        module, ends = Module(), [(each, [each.length]) for each in [*inputs, result.buffer]]
        used = module.add(_FUNCTION, ends[:-1], method.calls, ends[-1:])
        function, given = self._load(module), list(map(tvm_ffi.from_dlpack, inputs.values()))

        # Within the model, the other weights push these out of the cache between calls.
        packed = [follow(method.recipe.steps, each.step, weights).flatten() for each in used]
        copies = self._model_bytes // max(sum(each.nbytes for each in packed), 1)
        sets = [
            [tvm_ffi.from_dlpack(each.view(stored_as(each.dtype)).clone()) for each in packed]
            for _ in range(min(max(copies, 1), _MOST_COPIES))
        ]
        turns = itertools.cycle(sets)
        return lambda: function(*given, *next(turns))[0]

    def _load(self, module: Module) -> Any:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        native.export(module.build(target(self._cpu)), self._compiler, folder, folder / "task.so")
        library = tvm.runtime.load_module(str(folder / "task.so"))
        return tvm.relax.VirtualMachine(library, tvm.cpu(), memory_cfg="pooled")[_FUNCTION]


def require_same_result(task: Task, schedule: Schedule, run: Run, default: Run) -> None:
    got, wanted = (torch.from_dlpack(each()).double() for each in (run, default))
    # Sums in another order round differently, and a half type may then round the other way.
    tolerance = 1e-4 if task.result.dtype.itemsize > 2 else 1e-2
    if not (got - wanted).abs().max() <= tolerance * wanted.abs().max():
        raise ExportError(
            f"The schedule {schedule} changes the result of {task.name}.\n"
            "That is a fault in rules_torch_export. Please report it."
        )


def _random(tensor: Described, generator: torch.Generator) -> torch.Tensor:
    if tensor.dtype.is_floating_point:
        return torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype)
    return torch.randint(2, tensor.shape, generator=generator).to(tensor.dtype)
