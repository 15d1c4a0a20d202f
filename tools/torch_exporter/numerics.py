"""Makes eager PyTorch give the same bits on every build machine, as a shared cache requires."""

import os

_SETTINGS = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    # This is the only mode in which MKL takes the same code path on Intel and AMD processors.
    "MKL_CBWR": "COMPATIBLE",
    "MKL_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


def pin(*, hide_gpus: bool = True) -> None:
    """Pins the instruction set and the thread count. It must run before torch is imported."""
    os.environ.update(_SETTINGS | ({"CUDA_VISIBLE_DEVICES": ""} if hide_gpus else {}))
