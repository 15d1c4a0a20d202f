"""Times builds with these rules against one plain export script in a genrule for each artifact."""

import argparse
import os
import statistics
import struct
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks.builds.workspace import BACKENDS, MODELS, Workspace

_EDITS = 3


def _row(work: str, plain: float, ours: float, remark: str = "") -> str:
    return f"| {work} | {plain:.1f} s | {ours:.1f} s | {plain / ours:.1f}{remark} |"


def _cold(workspace: Workspace, targets: Sequence[str]) -> tuple[float, float]:
    """Returns the plain script's build time with nothing cached, and ours."""
    return workspace.cold_seconds([f"plain_{x}" for x in targets]), workspace.cold_seconds(targets)


def _after_edits(
    workspace: Workspace, target: str, edit: Callable[[], None]
) -> tuple[float, float]:
    """Returns the plain script's rebuild time after an edit, and the median of ours."""
    ours = []
    for _ in range(_EDITS):
        edit()
        ours.append(workspace.seconds(target))
    workspace.bazel("build", "--nobuild", f"plain_{target}")
    return workspace.seconds(f"plain_{target}"), statistics.median(ours)


def small(workspace: Workspace) -> Iterator[str]:
    target, source = "linear_aoti", workspace.root / "zoo.py"
    yield _row("One new small AOTInductor model, nothing cached", *_cold(workspace, [target]))

    def widen() -> None:
        source.write_text(source.read_text().replace("WIDTH = ", "WIDTH = 8 + ", 1))

    yield _row("A changed model, warm", *_after_edits(workspace, target, widen))
    workspace.bazel("test", "linear_test")
    source.write_text(f"# A comment.\n{source.read_text()}")
    yield f"| A comment edit | | Runs {', '.join(workspace.mnemonics('test', 'linear_test'))} | |"


def several(workspace: Workspace) -> Iterator[str]:
    targets = [f"{model}_{backend}" for model in MODELS for backend in BACKENDS]
    times = _cold(workspace, targets)
    yield _row("8 models on AOTInductor, ExecuTorch and TVM, nothing cached", *times)


def retrained(workspace: Workspace) -> Iterator[str]:
    def train() -> None:
        with (workspace.root / "resnet.safetensors").open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(struct.pack("<f", next(steps) / 1000))

    steps = iter(range(100))
    for name, target in ("AOTInductor", "resnet_aoti"), ("TVM", "resnet_tvm"):
        workspace.bazel("build", target)
        times = _after_edits(workspace, target, train)
        train()
        actions = ", ".join(workspace.mnemonics("build", target))
        yield _row(f"Retrained ResNet-18, {name}", *times, f"; runs {actions}")


def many(workspace: Workspace) -> Iterator[str]:
    # The first run only warms up the JVM.
    patterns = {count: workspace.declare_many(count) for count in (500, 250, 1000, 4000)}
    times = {count: workspace.seconds("--nobuild", each) for count, each in patterns.items()}
    cells = ", ".join(f"{times[count]:.1f} s" for count in (250, 1000, 4000))
    yield f"| Analysing 250, 1,000 and 4,000 artifacts | | {cells} | |"
    workspace.bazel("build", patterns[1000])
    idle = statistics.median(workspace.seconds(patterns[1000]) for _ in range(_EDITS))
    yield f"| 1,000 artifacts, nothing to do | | {idle:.1f} s | |"


def main() -> None:
    parts = {each.__name__: each for each in (small, several, retrained, many)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, required=True, help="ResNet-18's weights")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    print("| Work | Plain script | These rules | Times as fast |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace(Path(folder), options.checkpoint, options.jobs)
        try:
            for name in options.only:
                for row in parts[name](workspace):
                    print(row, flush=True)
        finally:
            workspace.bazel("clean", "--expunge")


if __name__ == "__main__":
    main()
