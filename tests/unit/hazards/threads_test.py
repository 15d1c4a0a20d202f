"""Tests how many threads calls use, and that they overlap. threads_test.cc does so from C++."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from artifacts import BACKENDS, each_backend, manifest_of

import torch_artifacts

X = torch.rand(512)


def thread_states():
    stats = (each.read_text() for each in Path("/proc/self/task").glob("*/stat"))
    return [each.rpartition(") ")[2][0] for each in stats]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@each_backend
def test_other_python_threads_run_during_a_call(backend):
    artifact, calls_seen, in_call = torch_artifacts.load(manifest_of(backend), threads=1), set(), 0
    session, method = artifact._session, artifact.manifest.signature.methods["spread"]

    def watch():
        while in_call >= 0:
            calls_seen.add(in_call)
            time.sleep(0.0001)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # Only a thread that releases the GIL now lets another run.
    (watcher := threading.Thread(target=watch)).start()
    try:
        for in_call in range(1, 200):  # noqa: B007
            results = session.run(method.name, [X])
            calls_seen.discard(0)
            if len(calls_seen) > 3:
                break
    finally:
        in_call = -1
        watcher.join()
        sys.setswitchinterval(interval)
    assert len(calls_seen) > 3 and len(results) == 1


@each_backend
@pytest.mark.parametrize("threads", [1, 2])
def test_short_lived_callers_leave_no_threads_and_all_then_sleep(backend, threads):
    artifact = torch_artifacts.load(manifest_of(backend), threads=threads)
    artifact.spread(X)
    before = len(thread_states())
    for _ in range(100):
        (caller := threading.Thread(target=artifact.spread, args=[X])).start()
        caller.join()
    wait_until(lambda: len(thread_states()) <= before)
    wait_until(lambda: thread_states().count("R") == 1)


def test_tvm_has_one_pool_for_all_callers():
    artifact = torch_artifacts.load(manifest_of("tvm"), threads=2)
    all_have_called, before = threading.Barrier(9), len(thread_states())

    def call():
        artifact.new_instance().spread(X)
        all_have_called.wait(), all_have_called.wait()

    for _ in range(8):
        threading.Thread(target=call).start()
    all_have_called.wait()
    workers = len(thread_states()) - before - 8
    all_have_called.wait()
    assert workers <= max(len(os.sched_getaffinity(0)) - 1, 1)


def run_python(program, **variables):
    command = [sys.executable, "-c", f"import torch, torch_artifacts\n{program}"]
    return subprocess.check_output(command, env=os.environ | variables, text=True, timeout=120)


def test_the_process_can_exit_while_daemon_threads_are_in_calls():
    program = f"""
import threading, time
def keep_calling(artifact, x):
    while True:
        artifact.spread(x).mul(2).sum()
for artifact in list(map(torch_artifacts.load, {list(map(manifest_of, BACKENDS))})):
    threading.Thread(target=keep_calling, args=[artifact, torch.rand(512)], daemon=True).start()
time.sleep(0.2)
print("done")
"""
    assert run_python(program) == "done\n"


def test_openmp_pinning_the_main_thread_does_not_lower_the_cpu_count():
    said = run_python("print(torch_artifacts.cpus.available())", OMP_PROC_BIND="true")
    torch_artifacts.cpus.available.cache_clear()
    assert int(said) == torch_artifacts.cpus.available()


@each_backend
def test_the_default_thread_count_follows_the_quota(backend, monkeypatch):
    monkeypatch.setattr(torch_artifacts.cpus, "quotas", lambda root: [1])
    artifact = torch_artifacts.load(manifest_of(backend))
    wait_until(lambda: thread_states().count("R") == 1)
    before = time.process_time() - time.thread_time()
    for _ in range(30):
        artifact.spread(X)
    assert time.process_time() - time.thread_time() - before < 0.001  # That is on other threads.
