"""Tries PyTorch's operators on one back end, and writes its column of the operator table."""

from torch_exporter import numerics

numerics.pin()

# ruff: noqa: E402 - torch reads those settings on import
import argparse
import concurrent.futures
import functools
import gc
import multiprocessing
import os
import sys
from pathlib import Path

import backend
import tqdm
import verdicts
from operator_samples import OPERATORS
from result_table import write_cells


def summary(found):
    right = {each.dtype for each in found if each.outcome == verdicts.RIGHT}
    if any(each.is_fault for each in found):
        return "FAULT"
    if not right:
        return "no"
    return "yes" if all(each.outcome == verdicts.RIGHT for each in found) else "partly"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", help="by their names in OpInfo; by default all")
    parser.add_argument("--every", type=int, default=1, help="5 tries a fifth of them")
    parser.add_argument("--seed", type=int, default=0, help="chooses the samples, and that part")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    for name in set(options.operators) - OPERATORS.keys():
        parser.error(f"OpInfo has no operator '{name}'")
    names = options.operators or list(OPERATORS)[options.seed % options.every :: options.every]

    verdicts.warm_up()
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)
    cells, fork = {}, multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(options.jobs, fork) as pool:
        results = pool.map(functools.partial(verdicts.of, seed=options.seed), names)
        for name, found in zip(tqdm.tqdm(names, disable=None), results, strict=True):
            cells[name] = summary(found) if found else ""
            for fault in (each for each in found if each.is_fault):
                print(f"{name}: {fault}", flush=True)
    page = Path(os.environ["BUILD_WORKSPACE_DIRECTORY"], "docs/reference/operators.md")
    if page.exists():  # Another workspace has no such page.
        write_cells(
            page, "Operator", {x: {backend.NAME: cell} for x, cell in cells.items() if cell}
        )
    print({each: list(cells.values()).count(each) for each in ("yes", "partly", "no", "FAULT")})
    return int("FAULT" in cells.values())


if __name__ == "__main__":
    sys.exit(main())
