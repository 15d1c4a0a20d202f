"""Tests that a forked child can use artifacts. forking_test.cc does so from C++."""

import multiprocessing
import threading

import pytest
import torch
from artifacts import each_backend, manifest_of

import torch_artifacts

pytestmark = each_backend


@pytest.mark.parametrize("is_busy", [False, True], ids=["after a call", "during calls"])
def test_a_forked_child_can_call_and_load(backend, is_busy):
    artifact, x = torch_artifacts.load(manifest_of(backend), threads=2), torch.rand(512)
    expected, is_done = artifact.spread(x), threading.Event()

    def keep_calling():
        while is_busy and not is_done.is_set():
            artifact.spread(x)

    def in_child():
        torch.testing.assert_close(artifact.spread(x), expected)
        torch.testing.assert_close(torch_artifacts.load(manifest_of(backend)).spread(x), expected)

    (caller := threading.Thread(target=keep_calling)).start()
    try:
        for _ in range(4):
            (child := multiprocessing.get_context("fork").Process(target=in_child)).start()
            child.join(timeout=60)
            child.kill()
            assert child.exitcode == 0
            torch.testing.assert_close(artifact.spread(x), expected)
    finally:
        is_done.set()
        caller.join()
