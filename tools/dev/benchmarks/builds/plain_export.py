"""The baseline: one script that exports a model with stock settings, without these rules."""

import argparse
import runpy
from typing import Any

import safetensors.torch
import torch


def main() -> None:
    parser = argparse.ArgumentParser()
    for name in ("backend", "output", "source", "factory"):
        parser.add_argument(name)
    parser.add_argument("checkpoint", nargs="?")
    options = parser.parse_args()
    code = runpy.run_path(options.source)
    model = code[options.factory]().eval()
    if options.checkpoint:
        model.load_state_dict(safetensors.torch.load_file(options.checkpoint))
    with torch.no_grad():
        program = torch.export.export(model, code["get_inputs"]())
        {"aoti": _aoti, "et": _executorch, "tvm": _tvm}[options.backend](program, options.output)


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
    main()
