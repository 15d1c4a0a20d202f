"""Compiles every method into one package, with the weights built in."""

import importlib.metadata
import json
import os
import shlex
from pathlib import Path
from typing import Any

import torch
import torch._inductor
import torch._inductor.package
from torch._inductor.utils import clear_caches
from torch.export.passes import move_to_device_pass

from torch_artifacts.backends import tf32
from torch_exporter.backends import CompileRequest, gpus
from torch_exporter.backends.aoti import common, inductor_patches
from torch_exporter.backends.aoti_cuda.linking import DETAILS, PACKAGE, model_name
from torch_exporter.capture import guards
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.hardware import Gpus, cpu_level
from torch_exporter.lowering import index_checks, method_export, precision, symbols

aten = torch.ops.aten


def compile(request: CompileRequest) -> Gpus | None:
    """Compiles for the local GPU. Without --cuda-archs it targets the CPU, for testing."""
    if not request.is_for_gpu:
        _package(request, "cpu")
        return None
    arch = gpus.local_architecture(request, "AOTInductor for CUDA")
    gpus.require_precision(request, arch)
    if "CUDA_HOME" not in os.environ:  # Bazel never sets it.
        os.environ |= toolkit_environment(request.compiler, request.scratch)
    _package(request, "cuda:0")
    return Gpus([arch])


def toolkit_environment(compiler: str, scratch: Path) -> dict[str, str]:
    """Returns variables that present the SDK's wheels to Inductor and Triton as a CUDA toolkit."""
    wheels, home = Path(torch.__file__).parents[1], scratch / "cuda"
    (libraries,) = wheels.glob("nvidia/cu[0-9]*/lib")
    (home / "lib64").mkdir(parents=True)
    # NVIDIA's wheel of the runtime lacks the `crt` headers. Triton's has them all.
    (home / "include").symlink_to(wheels / "triton/backends/nvidia/include")
    (runtime,) = libraries.glob("libcudart.so.*")
    (home / "lib64/libcudart.so").symlink_to(runtime)
    # The driver is the one part that only the host can supply.
    mapped = Path("/proc/self/maps").read_text().splitlines()
    for driver in {line.split(maxsplit=5)[-1] for line in mapped if "/libcuda.so" in line}:
        for name in ("libcuda.so", "libcuda.so.1"):
            (home / "lib64" / name).symlink_to(driver)
    cccl = importlib.metadata.distribution("nvidia-cuda-cccl")
    return {
        "CC": compiler.removesuffix("g++") + "gcc",
        "CUDA_HOME": str(home),
        "CUDA_INC_PATH": str(cccl.locate_file(libraries.relative_to(wheels).with_name("include"))),
        "TRITON_CACHE_DIR": str(scratch / "triton"),
        "TRITON_LIBCUDA_PATH": str(home / "lib64"),
    }


def move_to_device(
    program: torch.export.ExportedProgram, device: str
) -> torch.export.ExportedProgram:
    """Moves the program, with views turned into reshapes, as GPU kernels give other strides."""
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                if node.target in (aten.view.default, aten._unsafe_view.default):
                    node.target = aten.reshape.default
            module.recompile()
    return move_to_device_pass(program, device)


def _package(request: CompileRequest, device: str) -> None:
    graph, signature = request.graph, request.signature
    if not request.weights or not request.cpu:
        raise ExportError("AOTInductor for CUDA needs --weights and --cpu.")
    weights, half = precision.checked_weights(request), precision.half_dtype(request)
    for name, spec in precision.weight_specs(graph, half).items():
        weights[name] = weights[name].to(getattr(torch, spec.dtype))
    options = _options(request, request.cpu)
    uses_tf32 = request.settings.get("precision") == "tf32"
    files: dict[str, Any] = {}
    operators, flagged = {}, []
    for index, name in enumerate(signature.methods):
        specs, method = method_export.argument_specs(signature, name), graph.methods[name]
        interpreter = index_checks.interpreter_for(method, precision.interpreter_for(half))
        # Inductor caches each kernel's machine code under a name that the next method reuses.
        clear_caches()
        module = method_export.module_for(
            graph, signature, name, weights, in_place=True, interpreter=interpreter
        )
        with while_doing(f"compiling '{name}' with Inductor"), guards.suppressed_in_convolutions():
            program = move_to_device(method_export.export(module, signature, name), device)
            assert program.example_inputs
            # Kernels are timed on these inputs, and uninitialized ones could hold any index.
            for each in program.example_inputs[0]:
                each.zero_()
            arguments = [each.to(device) for each in program.example_inputs[0]]
            with torch.no_grad(), tf32.allowed(uses_tf32), inductor_patches.applied():
                files[model_name(index)] = torch._inductor.aot_compile(
                    program.module(check_guards=False), tuple(arguments), options=dict(options)
                )
        symbols.require_every_size(program.graph_module, specs, signature.dims, "Inductor")
        extern = (Path(x) for x in files[model_name(index)] if str(x).endswith(".wrapper.json"))
        operators[name] = common.count_operators(program, "".join(map(Path.read_text, extern)))
        if index_checks.takes_indices(method):
            flagged.append(name)
    details = {"operators": operators, "flags_bad_index": flagged, "tf32": uses_tf32}
    (request.code / DETAILS).write_text(json.dumps(details))
    torch._inductor.package.package_aoti(str(request.code / PACKAGE), files)


def _options(request: CompileRequest, cpu: str) -> dict[str, Any]:
    fixed = {
        "aot_inductor.package": True,
        "aot_inductor.precompile_headers": False,
        "compile_threads": 1,
        "cpp.cxx": (shlex.quote(request.compiler),),
        "cpp.march": cpu_level(cpu).march,
        # No vector code for the host, whose CPU Inductor would otherwise probe.
        "cpp.simdlen": 0,
        "cpp.vec_isa_ok": False,
        "freezing": bool(request.settings.get("freeze")),
    }
    # torch 2.11 lacks this option, and compiles the host's code for the build machine's CPU.
    if "cpp.march" not in torch._inductor.config.get_config_copy():
        del fixed["cpp.march"]
    return common.merge_options(request.options, fixed)
