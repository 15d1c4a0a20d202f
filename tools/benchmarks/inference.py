"""Times the example models' artifacts beside eager PyTorch, and prints the ratios."""

import argparse
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import safetensors.torch
import torch
from models import softmax
from models.pretrained import minilm, resnet18

import torch_artifacts
from benchmarks import plain_exports
from torch_artifacts.manifest import SUFFIX
from torch_exporter.timing import median_seconds

_CALLS_PER_ROUND = 10
_SETTLING_SECONDS = 0.3  # TVM's workers spin for nearly this long.
_TOKENS = 64

_Model = Callable[..., torch.Tensor]
_Subject = tuple[dict[str, _Model], tuple[torch.Tensor, ...]]


def _resnet18(options: argparse.Namespace) -> _Subject:
    eager, inputs = resnet18.make_model().eval(), resnet18.get_inputs(options.batch)
    eager.load_state_dict(safetensors.torch.load_file(options.resnet18_checkpoint))
    return {"eager": eager, "plain XNNPACK script": plain_exports.xnnpack(eager, inputs)}, inputs


def _minilm(options: argparse.Namespace) -> _Subject:
    eager: torch.nn.Module = minilm.Embedder()
    weights = safetensors.torch.load_file(options.minilm_checkpoint)
    del weights["embeddings.position_ids"]
    eager.eval().load_state_dict(weights)
    return {"eager": eager}, tuple(minilm.get_inputs(options.batch, _TOKENS).values())


def _softmax(_: argparse.Namespace) -> _Subject:
    return {"eager": softmax.WeightedSum()}, softmax.get_inputs()


_SUBJECTS = {"resnet18": _resnet18, "minilm": _minilm, "softmax": _softmax}


def _artifacts(files: Sequence[Path], subject: str, batch: int) -> dict[str, _Model]:
    """Those that take this batch size."""
    found: dict[str, _Model] = {}
    for path in files:
        if path.name.startswith(subject) and path.name.endswith(SUFFIX):
            artifact = torch_artifacts.load(path)
            dim = artifact.manifest.signature.dims.get("batch")
            if not dim or dim.min <= batch <= dim.max:
                found[path.name.removesuffix(SUFFIX)] = artifact
    return found


@torch.inference_mode()
def _compare(models: Mapping[str, _Model], inputs: Sequence[torch.Tensor], rounds: int) -> None:
    calls = {name: functools.partial(each, *inputs) for name, each in models.items()}
    errors = {name: (call() - calls["eager"]()).abs().max() for name, call in calls.items()}
    times = median_seconds(
        calls, rounds=rounds, repeats=_CALLS_PER_ROUND, settling=_SETTLING_SECONDS
    )
    print(f"{'':24}{'median ms':>10}{'speed':>8}{'largest error':>15}")
    for name, seconds in times.items():
        speed = times["eager"] / seconds
        print(f"{name:24}{seconds * 1e3:10.2f}{speed:7.2f}x{errors[name]:15.1e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=_SUBJECTS, action="append", help="by default, all")
    parser.add_argument("--batch", type=int, default=1, help="softmax has only one size")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--resnet18-checkpoint", type=Path, required=True)
    parser.add_argument("--minilm-checkpoint", type=Path, required=True)
    parser.add_argument("files", nargs="+", type=Path, help="the artifacts' files")
    options = parser.parse_args()

    for subject in options.model or _SUBJECTS:
        models, inputs = _SUBJECTS[subject](options)
        print(f"\n{subject}, {list(inputs[0].shape)}, {torch.get_num_threads()} threads")
        _compare(models | _artifacts(options.files, subject, options.batch), inputs, options.rounds)


if __name__ == "__main__":
    main()
