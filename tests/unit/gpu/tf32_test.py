"""Tests the TF32 switches during and after a call. They exist even without a GPU."""

import concurrent.futures
import time

import pytest
import torch

from torch_artifacts.backends import tf32


def switches():
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    assert matmul.allow_tf32 == (matmul.fp32_precision == "tf32")
    return cudnn.allow_tf32, cudnn.conv.fp32_precision, matmul.fp32_precision


@pytest.mark.parametrize("users_choice", ["highest", "high", "medium"])
def test_the_process_gets_its_own_setting_back(users_choice):
    torch.set_float32_matmul_precision(users_choice)
    before = switches()
    with pytest.raises(ZeroDivisionError), tf32.allowed(False):
        assert switches() == (False, "ieee", "ieee")
        raise ZeroDivisionError
    with tf32.allowed(True):
        assert switches() == (True, "tf32", "tf32")
        assert torch.get_float32_matmul_precision() != "highest"  # Autotuning reads it.
    assert switches() == before and torch.get_float32_matmul_precision() == users_choice


def test_each_thread_keeps_its_setting_for_the_whole_call():
    def call(number):
        with tf32.allowed(number % 3 == 0):
            time.sleep(0.001)
            return switches()[2]

    before = switches()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(60))) == ["tf32", "ieee", "ieee"] * 20
    assert switches() == before
