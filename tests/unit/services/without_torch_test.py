"""Runs artifacts in a program that depends on nothing else, not even pytest, which brings torch."""

import importlib.util
import os
import unittest
from pathlib import Path

import decoder_et_py
import decoder_tvm_py
import numpy

import torch_artifacts


class WithoutTorch(unittest.TestCase):
    def test_the_runfiles_hold_no_torch_and_are_small(self):
        self.assertIsNone(importlib.util.find_spec("torch"))
        files = (
            Path(folder, name)
            for folder, _, names in os.walk(os.environ["TEST_SRCDIR"], followlinks=True)
            for name in names
        )
        self.assertLess(sum(each.stat().st_size for each in {x.resolve() for x in files}), 300e6)

    def test_both_backends_give_the_same_arrays_and_share_saved_state(self):
        first, second = decoder_tvm_py.load(), decoder_et_py.load()
        prompt = numpy.array([3, 1, 4])
        logits = first.prefill(prompt)
        self.assertEqual(
            (type(logits), logits.shape, first.device), (numpy.ndarray, (3, 50), "cpu")
        )
        numpy.testing.assert_allclose(second.new_instance().prefill(prompt), logits, atol=1e-4)
        second.load_state(first.save_state())
        token = numpy.int64(9)
        numpy.testing.assert_allclose(second.decode(token), first.decode(token), atol=1e-4)

    def test_errors(self):
        decoder = decoder_tvm_py.load()
        with self.assertRaisesRegex(torch_artifacts.InputError, "must be int64, got float64"):
            decoder.prefill(numpy.ones(3))
        with self.assertRaisesRegex(torch_artifacts.InputError, "no method 'forward'"):
            decoder(numpy.ones(3))
        with self.assertRaisesRegex(AttributeError, "no attribute 'parameters'"):
            decoder.parameters()


if __name__ == "__main__":
    unittest.main()
