"""A model with a custom operator that cannot be traced, since it calls NumPy."""

import torch


@torch.library.custom_op("acme::ranks", mutates_args=())
def ranks(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy().argsort().argsort())


@ranks.register_fake
def _(x):
    return torch.empty_like(x, dtype=torch.int64)


class Ranks(torch.nn.Module):
    def forward(self, x):
        return ranks(x) + 1


def get_inputs():
    return torch.randn(5)
