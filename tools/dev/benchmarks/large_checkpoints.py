"""Measures the peak memory and the time of each action as the checkpoint grows to 2.5 GB."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_LAYER_BYTES = 4096 * 4096 * 4
_MODEL = """
import torch

def make_model(layers):
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(layers)))
    # The checkpoint lacks this, so capture builds the model twice to check that it is not random.
    model.register_buffer("table", torch.arange(8), persistent=False)
    return model

def get_inputs():
    return torch.randn(1, 4096)

if __name__ == "__main__":
    import sys
    import safetensors.torch
    safetensors.torch.save_file(make_model(int(sys.argv[1])).state_dict(), sys.argv[2])
"""
_OUTPUTS = {"aoti": ["a.pt2"], "executorch": ["a.pte"], "package": ["a.pt"], "tvm": ["a.so", "w"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[10, 20, 38], help="each 64 MiB")
    rows: dict[str, list[str]] = {}
    counts = parser.parse_args().layers
    for layers in counts:
        size = layers * _LAYER_BYTES
        with tempfile.TemporaryDirectory() as folder:
            for action, (seconds, peak) in _build(Path(folder), layers):
                rows.setdefault(action, []).append(f"{peak / size:.2f}x, {seconds:.1f} s")
    print("| Action |", " | ".join(f"{n * _LAYER_BYTES / 1e9:.2f} GB" for n in counts), "|")
    print("| --- " * (len(counts) + 1) + "|")
    for action, cells in rows.items():
        print(f"| {action} | {' | '.join(cells)} |")


def _build(folder: Path, layers: int) -> Iterator[tuple[str, tuple[float, int]]]:
    (folder / "model.py").write_text(_MODEL)
    # Another process saves it, since this one's memory would count in every child's peak.
    saving = [sys.executable, "model.py", str(layers), "checkpoint.safetensors"]
    subprocess.run(saving, cwd=folder, check=True)
    spec = {"main": "model.py", "factory": "make_model", "weights": ["checkpoint.safetensors"]}
    (folder / "spec").write_text(json.dumps(spec | {"factory_args": repr({"layers": layers})}))
    graph, weights, signature = "--graph=graph", "--weights=weights", "--signature=signature"
    yield "Capture", _measure(folder, "model", "capture", "--model=spec", graph, weights, signature)
    _measure(folder, "model", "examples", "--model=spec", signature, "--output=examples")
    for name, outputs in _OUTPUTS.items():
        code = [f"--backend=torch_exporter.backends.{name}", f"--code={name}"]
        inputs = [graph, weights, signature, "--examples=examples", "--cpu=x86-64-v3"]
        yield f"Compile, {name}", _measure(folder, name, "compile", *code, *inputs)
        linking = [weights, "--manifest=manifest", "--outputs", *outputs]
        yield f"Link, {name}", _measure(folder, name, "link", *code, *linking)
        for output in outputs:
            (folder / output).unlink()


def _measure(folder: Path, tool: str, *arguments: str) -> tuple[float, int]:
    """Runs an exporter program, and returns its time in seconds and its peak resident bytes."""
    package = "rules/private" if tool == "model" else "rules/private/backends"
    program = Path(package, f"{tool}_exporter.sh").absolute()
    env = os.environ | {"RUNFILES_DIR": str(Path.cwd().parent)}
    os.sync()  # Otherwise this action would wait for the last one's writes.
    start = time.perf_counter()
    child = subprocess.Popen([program, *arguments], cwd=folder, env=env)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{tool} {arguments[0]} failed.")
    return time.perf_counter() - start, usage.ru_maxrss * 1024


if __name__ == "__main__":
    main()
