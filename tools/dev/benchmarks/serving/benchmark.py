"""Compares MiniLM's throughput in Triton with direct calls, and with ONNX Runtime in Triton."""

import argparse
import concurrent.futures
import functools
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import onnxruntime
import torch
import transformers
import tritonclient.grpc
from onnxruntime.transformers import optimizer

import torch_artifacts
from torch_checks import triton_server

_CLIENTS, _TOKENS, _ROUNDS, _SECONDS = 16, 64, 5, 2
_NAMES = ["input_ids", "attention_mask", "token_type_ids"]
_OURS = Path("../_triton/tools/dev/benchmarks/serving/models.models/models/minilm_tvm")


class _Embedder(torch.nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(folder, attn_implementation="eager")

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        hidden = self.model(**dict(zip(_NAMES, inputs, strict=True))).last_hidden_state
        return torch.nn.functional.normalize((hidden * inputs[1][..., None]).sum(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--server", "--config", "--onnx-model"):
        parser.add_argument(flag, type=Path, required=True, help="set by the target")
    options = parser.parse_args()
    artifact = torch_artifacts.load(_OURS / "1/artifact/minilm_tvm.so")
    with tempfile.TemporaryDirectory() as scratch:
        repository = Path(scratch)
        (repository / "ours").symlink_to(_OURS.absolute())
        _write_onnx_models(repository, options.config.parent, options.onnx_model)
        env = os.environ | {"ONNX_RUNTIME_FOLDER": str(Path(onnxruntime.__file__).parents[1])}
        env["RUNFILES_DIR"] = str(Path.cwd().parent)
        flags = f"--model-repository={repository}", "--log-info=false"
        with triton_server.running(
            options.server, *flags, env=env, stdout=subprocess.DEVNULL
        ) as at:
            runs = {
                f"Direct calls, batch {batch}": functools.partial(
                    _items_a_second, functools.partial(artifact, **_inputs(batch)), batch
                )
                for batch in (1, 4, 8, 16, 32)
            }
            expected = artifact(**_inputs(1))["embeddings"]
            for model in sorted(each.name for each in repository.iterdir()):
                runs[f"Triton, {model}"] = functools.partial(_served, at["grpc"], model, expected)
            rounds = [[run() for run in runs.values()] for _ in range(_ROUNDS)]
    for name, speeds in zip(runs, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(speeds):.0f} texts a second")


def _inputs(batch: int) -> dict[str, Any]:
    ids = numpy.tile(numpy.arange(2000, 2000 + _TOKENS), (batch, 1))
    return dict(zip(_NAMES, [ids, numpy.ones_like(ids), numpy.zeros_like(ids)], strict=True))


def _write_onnx_models(repository: Path, checkpoint: Path, code: Path) -> None:
    """Writes the model as exported and after ONNX Runtime's optimizer, each with our config."""
    plain, fused = (repository / f"onnx_runtime{x}/1/model.onnx" for x in ("", "_optimized"))
    for version in (plain.parent, fused.parent):
        version.mkdir(parents=True)
        shutil.copy(code, version / "model.py")
        for name in ("config.pbtxt", "runtime", "warmup"):
            (version.parent / name).symlink_to((_OURS / name).absolute())
    inputs = tuple(map(torch.from_numpy, _inputs(2).values()))
    axes = {name: {0: "batch"} for name in _NAMES}
    model = _Embedder(checkpoint).eval()
    torch.onnx.export(model, inputs, plain, dynamo=False, input_names=_NAMES, dynamic_axes=axes)
    optimizer.optimize_model(str(plain), opt_level=0).save_model_to_file(str(fused))


def _items_a_second(call: Callable[[], object], batch: int = 1) -> float:
    call()
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SECONDS:
        call()
        count += batch
    return count / elapsed


def _served(address: str, model: str, expected: Any) -> float:
    """Each client sends one text, and the next as soon as it has the answer."""
    client = tritonclient.grpc.InferenceServerClient(address)
    inputs = [
        tritonclient.grpc.InferInput(name, each.shape, "INT64").set_data_from_numpy(each)
        for name, each in _inputs(1).items()
    ]
    call = functools.partial(client.infer, model, inputs)
    numpy.testing.assert_allclose(call().as_numpy("embeddings"), expected, atol=1e-4)
    with concurrent.futures.ThreadPoolExecutor(_CLIENTS) as clients:
        return sum(clients.map(_items_a_second, [call] * _CLIENTS))


if __name__ == "__main__":
    main()
