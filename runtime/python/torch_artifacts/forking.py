"""Lets a process fork at any time, as pre-forking servers do.

A child has only the thread that forked. A lock that another thread held during a call would stay
locked forever, in our code or in a back end's. So a fork waits for the calls in progress. So does
the process's exit, which would otherwise end a daemon thread within native code, and abort.
"""

import atexit
import contextlib
import os
import threading
import time
import weakref
from typing import Any

_FORKING = threading.RLock()
_every_lock: "weakref.WeakSet[Any]" = weakref.WeakSet()
_held_for_fork: list[Any] = []


class _ThisThread(threading.local):
    """Holds a lock for each thread, which is cheaper per call than a shared counter."""

    def __init__(self) -> None:
        self.lock: Any = threading.RLock()
        with _FORKING:
            _every_lock.add(self.lock)


_this_thread = _ThisThread()


def delay_fork() -> Any:
    """Returns a context manager. While it is entered, no other thread can fork."""
    lock = _this_thread.lock
    # Python's locks are not fair, so a thread that calls in a loop must yield to a waiting fork.
    if _held_for_fork and not lock._is_owned():
        with _FORKING:
            pass
    return lock


def _before_fork() -> None:
    _FORKING.acquire()
    _held_for_fork.extend(_every_lock)
    for lock in _held_for_fork:
        lock.acquire()


def _after_fork() -> None:
    locks = [*_held_for_fork, _FORKING]
    _held_for_fork.clear()
    for lock in locks:
        # If a signal interrupted the wait, Python has forked without some of them.
        with contextlib.suppress(RuntimeError):
            lock.release()


class _WaitsForCallsWhenFreed:
    def __del__(self) -> None:
        _before_fork()
        # torch also releases the GIL to convert or free a result, and aborts if Python has ended
        # by then. This lets the other callers reach their next call, where they block safely.
        if not all(lock is _this_thread.lock for lock in _held_for_fork):
            time.sleep(0.25)


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
# atexit frees its arguments after it has run every handler, and those may still need calls.
atexit.register(id, _WaitsForCallsWhenFreed())
