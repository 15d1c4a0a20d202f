"""Runs one action in a forked child that leaves no process, temporary file or memory behind."""

import contextlib
import ctypes
import functools
import os
import shutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_AWAITED = {signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM}
_libc = ctypes.CDLL(None)


def run(action: Callable[[], int]) -> tuple[int, str]:
    """Returns the action's exit status, or minus the signal that killed it, and its output."""
    worker = os.getpid()
    with tempfile.TemporaryFile() as log, tempfile.TemporaryFile() as status:
        if not (supervisor := os.fork()):
            try:
                os.write(status.fileno(), b"%d" % _supervise(action, worker, log.fileno()))
            finally:
                os._exit(0)
        _, own_status = os.waitpid(supervisor, 0)
        log.seek(0)
        status.seek(0)
        code = int(status.read() or os.waitstatus_to_exitcode(own_status) or 1)
        return code, log.read().decode(errors="replace")


def cause_of_death(number: int) -> str:
    if number == signal.SIGKILL:
        return "it was killed, most likely for lack of memory. Try a lower --jobs."
    return f"it crashed with {signal.Signals(number).name}."


def _supervise(action: Callable[[], int], worker: int, log: int) -> int:
    """Runs the child and cleans up after it, even if the worker dies. Returns its exit status."""
    os.setsid()
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if os.getppid() != worker:
        return 1
    folder = tempfile.mkdtemp(prefix="torch_exporter_")
    if not (child := os.fork()):
        _run_child(action, folder, log)
    with contextlib.suppress(OSError):  # The child does the same, and may have been first.
        os.setpgid(child, child)
    has_ended = functools.partial(os.waitid, os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    while signal.sigwait(_AWAITED) == signal.SIGCHLD and not has_ended():
        pass
    os.killpg(child, signal.SIGKILL)
    _, status = os.waitpid(child, 0)
    _kill_orphans()
    shutil.rmtree(folder, ignore_errors=True)
    return os.waitstatus_to_exitcode(status)


def _kill_orphans() -> None:
    """Kills descendants that have left the child's process group, if the kernel lists them."""
    with contextlib.suppress(OSError):
        while orphans := Path("/proc/thread-self/children").read_text().split():
            for orphan in map(int, orphans):
                os.kill(orphan, signal.SIGKILL)
                os.waitpid(orphan, 0)


def _run_child(action: Callable[[], int], folder: str, log: int) -> None:
    status = 1
    try:
        os.setpgid(0, 0)
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        tempfile.tempdir = os.environ["TMPDIR"] = folder
        _sandbox()
        status = action()
    except SystemExit as error:
        status = 1 if error.code else 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _sandbox() -> None:
    """Cuts off the network as Bazel's sandbox does, and volunteers for the OOM killer."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    user, group = os.getuid(), os.getgid()
    # Hosts may forbid this. Root needs no user namespace, and in one could not read others' files.
    if _libc.unshare(_CLONE_NEWNET) and not _libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
        with contextlib.suppress(OSError):
            Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
