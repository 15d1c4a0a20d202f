"""Asks NVIDIA's driver which GPUs are present. Unlike torch, it can say why there are none."""

import ctypes

from torch_artifacts.errors import LoadError
from torch_artifacts.manifest import Target
from torch_artifacts.optional_torch import HAS_TORCH

_DRIVER = "libcuda.so.1"
_MAJOR, _MINOR = 75, 76  # The driver's attribute ids for the compute capability.


def architectures() -> list[int]:
    """Returns each visible GPU's architecture, such as 86, or raises LoadError if there is none."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError as error:
        raise LoadError(
            f"NVIDIA's driver is missing ({error}). Use a machine with a GPU and its driver, and "
            "give any container access to them."
        ) from None

    def check(status: int) -> None:
        if status:
            text = ctypes.c_char_p(b"an unknown error")
            driver.cuGetErrorString(status, ctypes.byref(text))
            raise LoadError(
                f"NVIDIA's driver offers no GPU: {(text.value or b'').decode()} (error {status}). "
                "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
            )

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        check(getattr(driver, function)(ctypes.byref(answer), *arguments))
        return answer.value

    check(driver.cuInit(0))
    devices = [ask("cuDeviceGet", index) for index in range(ask("cuDeviceGetCount"))]
    return [
        10 * ask("cuDeviceGetAttribute", _MAJOR, each) + ask("cuDeviceGetAttribute", _MINOR, each)
        for each in devices
    ]


def choose(target: Target, index: int | None) -> str:
    """Returns GPU `index`, or torch's current one. Raises LoadError if the target excludes it."""
    present = architectures()
    if not HAS_TORCH:
        raise LoadError("An artifact for a GPU needs torch, which is not installed. Install it.")
    if index is None:
        import torch

        index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    if index >= len(present):
        raise LoadError(f"There is no cuda:{index}: this process sees {len(present)} GPUs.")
    arch = present[index]
    if arch not in target.cuda_archs and not (target.later_gpus and arch > min(target.cuda_archs)):
        raise LoadError(
            f"The artifact was built for the GPU architectures "
            f"({', '.join(map(str, target.cuda_archs))}), but cuda:{index} is {arch}. "
            f"Build it with {arch} in `cuda_archs`."
        )
    return f"cuda:{index}"
