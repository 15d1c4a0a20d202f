"""A model for a CPU whose code needs the whole torch, as an extension built with CUDA may."""

import torch

assert torch.version.cuda


def make_model():
    return torch.nn.ReLU()


def get_inputs():
    return torch.randn(2)
