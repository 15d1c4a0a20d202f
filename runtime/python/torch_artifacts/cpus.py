"""Counts the CPUs that this process may use. runtime/cc/torch_artifacts/cpus.cc does so in C++."""

import contextlib
import ctypes
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

from torch_artifacts.optional_torch import HAS_TORCH


def default_threads() -> int:
    """Returns how many threads a call uses if `threads` was not given."""
    if not HAS_TORCH:
        asked = os.environ.get("OMP_NUM_THREADS", "")
        return min(available(), int(asked) if asked.isdecimal() and int(asked) else available())
    import torch  # Its count follows OMP_NUM_THREADS and torch.set_num_threads.

    return min(available(), torch.get_num_threads())


@functools.cache
def available() -> int:
    """Returns the size of the process's CPU affinity, or its cgroup's quota if that is lower.

    Each load and each fork clears the cache, since a worker may pin itself to some CPUs.
    """
    return min([_affinity(), *quotas(Path("/"))])


def _affinity() -> int:
    if HAS_TORCH:
        import torch  # noqa: F401 - loads OpenMP

        # With OMP_PROC_BIND, OpenMP has pinned the main thread, and only it knows the old count.
        openmp = ctypes.CDLL("libtorch_cpu.so")
        if openmp.omp_get_num_places():
            return int(openmp.omp_get_num_procs())
    return len(os.sched_getaffinity(os.getpid()))


def quotas(root: Path) -> Iterator[int]:
    """Yields the CPU quota, rounded up, of the process's cgroup and of each one above it."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:  # cgroup v2
                mount, names = root / "sys/fs/cgroup", ["cpu.max"]
            elif "cpu" in controllers.split(","):  # cgroup v1
                mount, names = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            # A container may see its own cgroup at the mount point, and not under its path.
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                # A file may be absent, and "max" or -1 means that there is no quota.
                with contextlib.suppress(OSError, ValueError):
                    text = " ".join((mount / group / name).read_text() for name in names)
                    quota, period = map(int, text.split())
                    if quota > 0:
                        yield math.ceil(quota / period)


os.register_at_fork(after_in_child=available.cache_clear)
