"""Makes Inductor generate C++ for a given CPU, and records which constants that code loads.

This module and the patches use Inductor's private API, because its public entry
point probes the host's CPU, compiles with the host's g++, and gives each method its own blob
of weights. tests/unit/aoti fails if an upgrade moves any of it.
"""

import contextlib
import ctypes
import dataclasses
import hashlib
import importlib
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch._inductor
from torch._inductor import codecache, config, cpp_builder, cpu_vec_isa
from torch._inductor.codegen import common
from torch._inductor.codegen.cpp import CppKernel
from torch._inductor.fx_passes import joint_graph
from torch._inductor.graph import GraphLowering
from torch.utils._python_dispatch import _disable_current_modes

from torch_exporter.backends.aoti import (
    inductor_patches,
    openmp_errors,
    shape_patches,
)
from torch_exporter.backends.aoti.common import merge_options
from torch_exporter.capture import guards
from torch_exporter.errors import ExportError
from torch_exporter.hardware import CpuLevel

_VECTOR_ISAS = {8: cpu_vec_isa.VecAVX2, 16: cpu_vec_isa.VecAVX512}  # By float32 lanes.
_FIXED = {
    # Otherwise small weights are written into the code, where linking cannot replace them.
    "always_keep_tensor_constants": True,
    "aot_inductor.package": True,
    "aot_inductor.package_constants_in_so": False,
    "aot_inductor.package_constants_on_disk_format": "binary_blob",
    "aot_inductor.enable_line_tables": False,
    "aot_inductor.use_runtime_constant_folding": False,
    # Any fixed count above 1 keeps the host's out of the code. The real one is read at run time.
    "cpp.threads": 8,
    "cpp.dynamic_threads": True,
    "compile_threads": 1,
}
# These let torch's profiler see each kernel. `options` may override them.
_DEFAULTS = {"cpp.enable_kernel_profile": True, "cpp.enable_kernel_context_guard": False}
_RESERVED_PREFIXES = (
    # Autotuning times code on the build host, which would make the result depend on it.
    "max_autotune",
    # Debug information would name the build's folders.
    "aot_inductor.debug_compile",
    "aot_inductor.debug_symbols",
    "aot_inductor.output_path",
    "aot_inductor.package",
)


def warm_up() -> None:
    """Imports and initializes Inductor. Nothing here may depend on the CPU or on `options`."""
    for name in ("codegen.cpp_wrapper_cpu", "compile_fx", "fx_passes.pre_grad"):
        importlib.import_module(f"torch._inductor.{name}")
    importlib.import_module("torch.utils.cpp_extension")
    register_backends: Any = common.init_backend_registration
    register_backends()
    joint_graph.lazy_init(torch.device("cpu"))


@dataclasses.dataclass(frozen=True)
class Source:
    wrapper: str
    kernels: str
    extern_operators: str | None  # JSON for the operators that run through torch's dispatcher.
    wrapper_flags: list[str]
    kernel_flags: list[str]
    march: str


class Generator:
    """Generates a model's methods one after another, over one growing list of constants.

    Each method's library reads the start of the same blob, so a weight is stored and loaded once.
    """

    def __init__(
        self, cpu: CpuLevel, compiler: str, freeze: bool, options: Mapping[str, Any]
    ) -> None:
        # Weights are keyed by attribute name, and constants that Inductor creates by a number.
        self.constants: dict[str, torch.Tensor] = {}
        self._march = cpu.march
        self._by_content: dict[str, str] = {}
        # Outside of _targeting_our_cpu, calling bool() on an ISA would probe the host.
        self._isas = [_VECTOR_ISAS[cpu.lanes]()] if cpu.lanes in _VECTOR_ISAS else []
        fixed = _FIXED | {
            "freezing": freeze,
            # Folding would write the values of one-element weights into the code.
            "joint_graph_constant_folding": freeze,
            "cpp.cxx": (shlex.quote(compiler),),
            "cpp.march": cpu.march,
            "cpp.simdlen": self._isas[0].bit_width() if self._isas else 0,
        }
        self._config = _DEFAULTS | merge_options(options, fixed, _RESERVED_PREFIXES)

    def generate(self, program: torch.export.ExportedProgram) -> Source:
        sources: list[Source] = []

        def keep_source(graph: Any, wrapper: str, kernels: str, extern: Any, **_: Any) -> list[str]:
            if list(graph.constants) != list(self.constants) or graph.torchbind_constants:
                raise ExportError("Inductor made constants that cannot be stored with the weights.")
            # The wrapper only calls kernels. With the same flags at every CPU level, its headers
            # and the C interface are compiled once for all of them.
            with config.patch({"cpp.march": "x86-64"}):
                wrapper_flags = _flags([], min_optimize=True)
            flags = wrapper_flags, _flags(self._isas, min_optimize=False)
            kernels = openmp_errors.propagate_exceptions(kernels)
            sources.append(Source(wrapper, kernels, extern, *flags, self._march))
            return []

        assert program.example_inputs
        with (
            self._targeting_our_cpu(),
            self._sharing_constants(set(program.state_dict)),
            inductor_patches.applied(),
            shape_patches.applied(),
            guards.suppressed_in_convolutions(),
            guards.suppressed_in(CppKernel, "need_use_acc_helper"),
            # This would hash all of Triton's files, as the key of a cache that nothing reads.
            mock.patch.object(codecache.CacheBase, "get_system", lambda: {"hash": ""}),
            mock.patch.object(codecache.AotCodeCompiler, "compile", keep_source),
            torch.no_grad(),
        ):
            module = program.module(check_guards=False)
            torch._inductor.aot_compile(module, *program.example_inputs, options=dict(self._config))
        (source,) = sources
        return source

    @contextlib.contextmanager
    def _targeting_our_cpu(self) -> Iterator[None]:
        with (
            config.patch(self._config),
            mock.patch.object(cpu_vec_isa, "valid_vec_isa_list", lambda: self._isas),
            mock.patch.object(cpu_vec_isa.VecAVX2, "__bool__", lambda _: True),
            mock.patch.object(cpu_vec_isa.VecAVX512, "__bool__", lambda _: True),
        ):
            yield

    @contextlib.contextmanager
    def _sharing_constants(self, weights: set[str]) -> Iterator[None]:
        """Makes all graphs share `self.constants`."""
        construct = GraphLowering.__init__

        def register(graph: Any, name: str) -> str:
            graph.constants[name] = self.constants[name]
            graph.constant_reprs[name] = ""
            graph.allocated_constant_name[name] = name
            return name

        def start_with_known(graph: Any, *args: Any, **kwargs: Any) -> None:
            construct(graph, *args, **kwargs)
            for name in self.constants:
                register(graph, name)

        def allocate(graph: Any, name: str | None, data: torch.Tensor) -> str:
            if name is None or name not in weights:
                name = self._by_content.setdefault(_content_key(data), f"made{len(self.constants)}")
            self.constants.setdefault(name, data)
            # A branch of torch.cond is a graph of its own, but reads its constants from the root.
            while parent := getattr(graph, "parent", None):
                register(graph, name)
                graph = parent
            return register(graph, name)

        with (
            mock.patch.object(GraphLowering, "__init__", start_with_known),
            mock.patch.object(GraphLowering, "allocate_non_dup_const_name", allocate),
        ):
            yield


def _flags(isas: Sequence[cpu_vec_isa.VecISA], *, min_optimize: bool) -> list[str]:
    build = cpp_builder.CppTorchDeviceOptions(
        vec_isa=isas[0] if isas else cpu_vec_isa.invalid_vec_isa,
        device_type="cpu",
        aot_mode=True,
        compile_only=True,
        use_mmap_weights_external=True,
        min_optimize=min_optimize,
    )
    return [
        *(f"-{flag}" for flag in build.get_cflags()),
        *(f"-D{name.strip()}" for name in build.get_definitions()),
        *(f"-I{folder}" for folder in build.get_include_dirs()),
        *shlex.split(" ".join(build.get_passthrough_args())),
    ]


def stored_size(constant: torch.Tensor) -> int:
    if constant.numel() == 0:
        return 0
    if constant.is_mkldnn:
        return int(torch.ops.mkldnn._nbytes(constant))
    return constant.untyped_storage().nbytes()


def stored_bytes(constant: torch.Tensor) -> bytes:
    """Returns the whole storage as generated code reads it, in oneDNN's layout if it has one."""
    with _disable_current_modes():
        if constant.is_mkldnn:
            address = torch.ops.mkldnn.data_ptr(constant)
        else:
            address = constant.untyped_storage().data_ptr()
        return bytes((ctypes.c_char * stored_size(constant)).from_address(address))


def _content_key(constant: torch.Tensor) -> str:
    with _disable_current_modes():
        if constant.is_mkldnn:
            layout = torch.ops.mkldnn._get_mkldnn_serialized_md(constant).tolist()
        else:
            layout = [constant.stride(), constant.storage_offset()]
    content = hashlib.sha256(stored_bytes(constant)).hexdigest()
    return f"{constant.dtype} {constant.shape} {layout} {content}"
