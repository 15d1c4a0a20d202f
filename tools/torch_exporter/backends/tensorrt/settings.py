"""Checks the rule's attributes and options, since torch_tensorrt ignores unknown ones."""

import dataclasses
from collections.abc import Sequence
from typing import Self

from torch_exporter.backends import CompileRequest
from torch_exporter.backends.gpus import AMPERE
from torch_exporter.errors import ExportError

RTX_ARCHS = (75, 80, 86, 89, 120, 121)
_DEFAULT_MIN_BLOCK_SIZE = 5
_OPTIONS: dict[str, type] = {
    "assume_dynamic_shape_support": bool,
    "decompose_attention": bool,
    "max_aux_streams": int,
    "use_fp32_acc": bool,
}
# These steer the timing of kernels, which RTX leaves to the machine that loads the engine.
_CLASSIC_OPTIONS: dict[str, type] = {
    "l2_limit_for_tiling": int,
    "num_avg_timing_iters": int,
    "optimization_level": int,
    "sparse_weights": bool,
    "tiling_optimization_level": str,
}
_USE_CLASSIC = 'Use `tensorrt = "classic"`.'


@dataclasses.dataclass(frozen=True)
class Settings:
    tensorrt: str = "rtx"
    precision: str | None = None
    workspace_size: int | None = None
    hardware_compatible: bool = False
    require_full_compilation: bool = True
    min_block_size: int | None = None
    torch_executed_ops: Sequence[str] = ()
    torch_executed_modules: Sequence[str] = ()

    @classmethod
    def of(cls, request: CompileRequest) -> Self:
        settings = cls(**request.settings)
        settings._check_target(request.cuda_archs)
        settings._check_options(request)
        if settings.precision not in (None, "tf32", "float16", "bfloat16"):
            raise ExportError(
                f"`precision` is '{settings.precision}', but must be tf32, float16 or bfloat16."
            )
        for name in ("workspace_size", "min_block_size"):
            value = getattr(settings, name)
            if value is not None and (type(value) is not int or value < 1):
                raise ExportError(f"`{name}` must be a positive integer, not {value!r}.")
        for name in ("min_block_size", "torch_executed_ops", "torch_executed_modules"):
            if getattr(settings, name) and settings.require_full_compilation:
                raise ExportError(f"`{name}` needs `require_full_compilation = False`.")
        return settings

    @property
    def block_size(self) -> int:
        return self.min_block_size or _DEFAULT_MIN_BLOCK_SIZE

    def _check_target(self, archs: Sequence[int] | None) -> None:
        if archs is None:
            raise ExportError("TensorRT needs --cuda-archs.")
        if self.tensorrt == "rtx":
            if rejected := [arch for arch in archs if arch not in RTX_ARCHS]:
                raise ExportError(
                    f"`cuda_archs` has {rejected}, but TensorRT for RTX builds only for "
                    f"{list(RTX_ARCHS)}. Data-centre GPUs such as the H100 (90) and the B200 "
                    f"(100) need classic TensorRT. {_USE_CLASSIC}"
                )
            if self.hardware_compatible:
                raise ExportError(
                    "TensorRT for RTX would ignore `hardware_compatible`. List each GPU in "
                    f"`cuda_archs`, or: {_USE_CLASSIC}"
                )
        elif self.hardware_compatible and any(arch < AMPERE for arch in archs):
            raise ExportError(f"`hardware_compatible` needs `cuda_archs` of {AMPERE} or more.")

    def _check_options(self, request: CompileRequest) -> None:
        known = _OPTIONS | ({} if self.tensorrt == "rtx" else _CLASSIC_OPTIONS)
        for key in sorted(request.options.keys() & (_CLASSIC_OPTIONS.keys() - known)):
            raise ExportError(f"`options`: TensorRT for RTX would ignore '{key}'. {_USE_CLASSIC}")
        request.require_known_options(known)
        for key, value in request.options.items():
            if type(value) is not known[key]:
                raise ExportError(
                    f"`options`: '{key}' must be {known[key].__name__}, not {value!r}."
                )
        if request.options.get("use_fp32_acc") and request.precision != "float16":
            raise ExportError("`options`: 'use_fp32_acc' would be ignored, as nothing is float16.")
