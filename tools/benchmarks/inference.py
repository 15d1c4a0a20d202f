"""Times ResNet-18's artifacts beside eager PyTorch, and prints the ratios."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors.torch
import torch
from models.pretrained import resnet18

import torch_artifacts
from benchmarks import plain_exports
from torch_artifacts.manifest import SUFFIX

_CALLS_PER_ROUND = 10
_SETTLING_SECONDS = 0.05


def median_seconds(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The candidates take turns, so that a busy spell of the machine slows them all alike."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            # The last candidate's threads still spin, and its weights have filled the caches.
            time.sleep(_SETTLING_SECONDS)
            call()
            for _ in range(_CALLS_PER_ROUND):
                start = time.perf_counter()
                call()
                samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("files", nargs="+", type=Path, help="the artifacts' files")
    options = parser.parse_args()

    eager = resnet18.make_model().eval()
    eager.load_state_dict(safetensors.torch.load_file(options.checkpoint))
    models: dict[str, Callable[..., torch.Tensor]] = {"eager": eager}
    for path in options.files:
        if path.name.endswith(SUFFIX):
            models[path.name.removesuffix(SUFFIX)] = torch_artifacts.load(path)

    inputs = resnet18.get_inputs(options.batch)
    models["plain XNNPACK script"] = plain_exports.xnnpack(eager, inputs)
    with torch.inference_mode():
        errors = {
            name: (each(*inputs) - eager(*inputs)).abs().max() for name, each in models.items()
        }
        times = median_seconds(
            {name: functools.partial(each, *inputs) for name, each in models.items()},
            options.rounds,
        )
    print(f"Batch {options.batch}, {torch.get_num_threads()} threads")
    print(f"{'':24}{'median ms':>10}{'speed':>8}{'largest error':>15}")
    for name, seconds in times.items():
        speed = times["eager"] / seconds
        print(f"{name:24}{seconds * 1e3:10.2f}{speed:7.2f}x{errors[name]:15.1e}")


if __name__ == "__main__":
    main()
