"""One attention layer with a KV cache: two methods that share their weights and their state."""

from collections.abc import Iterator

import torch
from torch import nn

VOCABULARY = 50
WIDTH = 16
CONTEXT = 32


class Decoder(nn.Module):
    keys: torch.Tensor
    values: torch.Tensor
    length: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("keys", torch.zeros(CONTEXT, WIDTH), persistent=False)
        self.register_buffer("values", torch.zeros(CONTEXT, WIDTH), persistent=False)
        self.register_buffer("length", torch.tensor(0), persistent=False)

    def prefill(self, tokens: torch.Tensor) -> torch.Tensor:
        """Starts a new sequence, and returns the logits after each token."""
        self.length.zero_()
        return self._extend(tokens)

    def decode(self, token: torch.Tensor) -> torch.Tensor:
        return self._extend(token.reshape(1))[0]

    def _extend(self, tokens: torch.Tensor) -> torch.Tensor:
        positions = self.length + torch.arange(tokens.shape[0], device=tokens.device)
        queries, keys, values = self.project(self.embed(tokens)).chunk(3, dim=1)
        self.keys.index_copy_(0, positions, keys)
        self.values.index_copy_(0, positions, values)
        self.length.add_(tokens.shape[0])
        visible = torch.arange(CONTEXT, device=tokens.device) <= positions[:, None]
        scores = (queries @ self.keys.T / WIDTH**0.5).masked_fill(~visible, -torch.inf)
        logits: torch.Tensor = self.head(scores.softmax(dim=1) @ self.values)
        return logits


def prefill_inputs(prompt: int) -> torch.Tensor:
    return torch.randint(VOCABULARY, (prompt,))


def decode_inputs() -> torch.Tensor:
    return torch.randint(VOCABULARY, ())


def get_cases() -> Iterator[tuple[str, list[tuple[str, torch.Tensor]]]]:
    steps = [("decode", torch.tensor(token)) for token in (9, 2, 6, 5)]
    yield "generate", [("prefill", torch.tensor([3, 1, 4, 1, 5])), *steps]
