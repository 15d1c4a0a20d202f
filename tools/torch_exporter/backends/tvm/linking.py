"""Writes the weights in the form that the compiled kernels read. It imports no compiler."""

import importlib.metadata
import json
import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from torch_artifacts.signature import MethodSignature, Signature, dtype_name
from torch_artifacts.tensor_file import ALIGNMENT, header
from torch_exporter.backends import CpuVariant, Linked
from torch_exporter.backends.tvm import as_export_errors
from torch_exporter.capture.files import Weights
from torch_exporter.errors import ExportError
from torch_kernels.dtypes import storage_dtype
from torch_kernels.weight_plan import evaluate, merge

# The files that compiling leaves for linking.
LIBRARY, WEIGHT_PLAN, DETAILS = "library.so", "weight_plan.json", "details.json"
_LEAST_OMITTED_BYTES = 2**18


@as_export_errors()
def link(
    code: Path,
    signature: Signature,
    weights: Weights,
    outputs: Sequence[Path],
    variants: Mapping[str, CpuVariant] | None = None,
) -> Linked:
    library, weights_path = outputs
    plan: dict[str, Any] = {"steps": [], "results": {}}
    details = _add_level(CpuVariant(code, library), plan)
    if variants:
        levels = {cpu: _add_level(each, plan).items() for cpu, each in variants.items()}
        details["cpu_levels"] = {
            cpu: {key: value for key, value in own if value != details[key]}
            for cpu, own in levels.items()
        }
    details["zero_state"] = zeros = [
        x.name for x in signature.state if _is_large_zeros(weights[x.name])
    ]
    state = {f"state.{spec.name}": spec for spec in signature.state if spec.name not in zeros}

    def make(name: str) -> torch.Tensor:
        if spec := state.get(name):
            initial = weights[spec.name]
            return initial.movedim(1, -1) if spec.layout == "channels_last" else initial
        prepared = evaluate(plan["steps"], int(name), weights.__getitem__)
        return prepared.flatten().view(storage_dtype(prepared.dtype))

    examples = {name: make(name).to("meta") for name in state} | {
        name: torch.empty(length, dtype=storage_dtype(getattr(torch, dtype)), device="meta")
        for name, (dtype, length) in plan["results"].items()
    }
    _write_safetensors(weights_path, examples, make)
    return Linked(
        backend="tvm",
        versions={
            name: importlib.metadata.version(f"apache-{name}") for name in ("tvm", "tvm-ffi")
        },
        stock_loader={
            name: _stock_call(method, details["methods"][name], weights_path.name, zeros)
            for name, method in signature.methods.items()
        },
        details=details,
    )


def _is_large_zeros(tensor: torch.Tensor) -> bool:
    """An empty KV cache is not stored, since it can be as large as the quantized weights."""
    return tensor.nbytes >= _LEAST_OMITTED_BYTES and not tensor.flatten().view(torch.uint8).any()


def _add_level(level: CpuVariant, plan: dict[str, Any]) -> dict[str, Any]:
    """Copies a CPU level's library, and adds its weights to the plan. Returns its details."""
    assert level.output
    shutil.copyfile(level.code / LIBRARY, level.output)
    own, details = (json.loads((level.code / name).read_bytes()) for name in (WEIGHT_PLAN, DETAILS))
    names = list(map(str, merge(plan["steps"], own["steps"])))
    plan["results"] |= {names[int(step)]: result for step, result in own["results"].items()}
    for method in details["methods"].values():
        method["weights"] = [names[int(step)] for step in method["weights"]]
    return dict(details)


def _stock_call(
    method: MethodSignature, details: Mapping[str, Any], weights_name: str, zeros: Sequence[str]
) -> str:
    state = [f"zeros[{x!r}]" if x in zeros else f"tensors[{f'state.{x}'!r}]" for x in method.state]
    weights = f"*(tensors[name] for name in details['methods'][{method.name!r}]['weights'])"
    arguments = ", ".join([*state, *(spec.name for spec in method.inputs), weights])
    return (
        f"[{', '.join([spec.name for spec in method.outputs] + state)}] = "
        "tvm.relax.VirtualMachine(tvm.runtime.load_module(path), device)"
        f"[{details['function']!r}]({arguments})"
        f"  # All lie on `device`, such as tvm.cpu(). `tensors` is {weights_name}. "
        "A channels_last tensor has its channel axis last."
        + " `zeros` has the shapes of the signature's state."
        * bool(zeros)
    )


def _write_safetensors(
    path: Path, examples: Mapping[str, torch.Tensor], make: Callable[[str], torch.Tensor]
) -> None:
    """Writes `make(name)` for each name. `examples` give the dtypes and shapes in advance.

    It streams the tensors, since the safetensors library would need them all in memory at once.
    """
    # The format allows no gaps, so tensors that keep the next one on a cache line come first.
    sizes = {name: math.gcd(example.nbytes, ALIGNMENT) for name, example in examples.items()}
    names = sorted(examples, key=lambda name: (-sizes[name], name))
    entries = {name: (dtype_name(examples[name].dtype), examples[name].shape) for name in names}
    with path.open("wb") as stream:
        stream.write(header(entries))
        for name in names:
            tensor = make(name)
            if (tensor.dtype, tensor.shape) != (examples[name].dtype, examples[name].shape):
                raise ExportError("the code was compiled for other weights. Compile it again.")
            flat = tensor.contiguous().as_strided([tensor.numel()], [1])
            stream.write(flat.view(torch.uint8).numpy().data)
            del tensor, flat
