"""A language model's two ends, which share 32 MiB of weights."""

import torch
from torch import nn

WORDS, WIDTH = 2**15 + 5, 256


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.embedding(tokens).tanh() / WIDTH)

    def get_inputs(self, length):
        return torch.randint(WORDS, (length,)).index_fill(0, torch.tensor([0]), WORDS - 1)
