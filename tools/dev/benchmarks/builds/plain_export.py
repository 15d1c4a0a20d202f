"""The baseline: one script that exports a model with stock settings, without these rules."""

import runpy
import sys
from typing import Any

import safetensors.torch
import torch


def main(backend: str, output: str, source: str, factory: str, checkpoint: str = "") -> None:
    code = runpy.run_path(source)
    model = code[factory]().eval()
    if checkpoint:
        model.load_state_dict(safetensors.torch.load_file(checkpoint))
    with torch.no_grad():
        program = torch.export.export(model, code["get_inputs"]())
        {"aoti": _aoti, "et": _executorch, "tvm": _tvm}[backend](program, output)


def _aoti(program: Any, output: str) -> None:
    torch._inductor.aoti_compile_and_package(program, package_path=output)


def _executorch(program: Any, output: str) -> None:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    lowered.to_executorch().save(output)


def _tvm(program: Any, output: str) -> None:
    import tvm
    from tvm.relax.frontend.torch import from_exported_program

    tvm.compile(from_exported_program(program), target="llvm").export_library(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
