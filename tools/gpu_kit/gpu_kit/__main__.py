"""Runs every check of the kit, and prints one table. It exits with 1 if any check fails."""

import argparse
import collections
import concurrent.futures
import os
import sys
import tempfile
import time
from pathlib import Path

from gpu_kit.checks import Checks
from gpu_kit.running import FAILED, PASSED, SKIPPED, Runner

_CORRECTNESS_SHARE = 0.7  # The rest of the time limit is kept for the speed checks.


def main() -> int:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("--kit", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--output", type=Path, default=Path("results"), help="the folder to write")
    parser.add_argument("--seconds", type=float, default=450, help="the time limit")
    parser.add_argument("--only", default="", help="a regex that selects checks, such as decoder")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    start, jobs = time.monotonic(), max(len(os.sched_getaffinity(0)) * 3 // 4, 2)
    runner = Runner(options.output, options.only, start + options.seconds * _CORRECTNESS_SHARE)
    with (
        tempfile.TemporaryDirectory(prefix="gpu_kit_") as scratch,
        concurrent.futures.ThreadPoolExecutor(jobs) as pool,
    ):
        checks = Checks(options.kit, Path(scratch), runner)
        list(pool.map(lambda job: job(), checks.correctness_jobs()))
        runner.deadline = start + options.seconds
        list(pool.map(lambda job: job(), checks.speed_jobs()))

    counts = collections.Counter(row.result for row in runner.rows)
    totals = ", ".join(f"{counts[each]} {each}" for each in (PASSED, FAILED, SKIPPED))
    text = f"{runner.table()}\n{totals}, in {time.monotonic() - start:.0f} s.\n"
    (options.output / "results.md").write_text(text, encoding="utf-8")
    print(f"{text}The table and a log of each check are in {options.output}.")
    return int(counts[FAILED] > 0 or not counts[PASSED])


if __name__ == "__main__":
    sys.exit(main())
