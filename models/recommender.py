"""Scores an item for a user: embedding tables, and then an attention tower over the history."""

import torch
from torch import nn

USERS = 100
ITEMS = 500
DENSE_FEATURES = 8
WIDTH = 32
HEADS = 4


class Tables(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users = nn.Embedding(USERS, WIDTH)
        self.items = nn.Embedding(ITEMS, WIDTH)

    def forward(self, sparse: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return self.users(sparse["user"]), self.items(sparse["item"]), self.items(sparse["history"])


class Tower(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key_and_value = nn.Linear(WIDTH, 2 * WIDTH)
        self.mix = nn.Sequential(
            nn.Linear(3 * WIDTH + DENSE_FEATURES, WIDTH), nn.LayerNorm(WIDTH), nn.ReLU()
        )
        self.click = nn.Linear(WIDTH, 1)

    def forward(
        self, user: torch.Tensor, item: torch.Tensor, history: torch.Tensor, dense: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        parts = self.query(item)[:, None], *self.key_and_value(history).chunk(2, dim=2)
        query, keys, values = (each.unflatten(2, (HEADS, -1)).transpose(1, 2) for each in parts)
        interest = nn.functional.scaled_dot_product_attention(query, keys, values).flatten(1)
        hidden = self.mix(torch.cat([user, item, interest, dense], dim=1))
        return {"click": self.click(hidden).sigmoid()[:, 0], "embedding": hidden}


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = Tables()
        self.tower = Tower()

    def forward(self, features: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        scores: dict[str, torch.Tensor] = self.tower(*self.tables(features), features["dense"])
        return scores


def get_inputs(batch: int, sequence: int) -> tuple[dict[str, torch.Tensor]]:
    features = {
        "user": torch.randint(USERS, (batch,)),
        "item": torch.randint(ITEMS, (batch,)),
        "history": torch.randint(ITEMS, (batch, sequence)),
        "dense": torch.randn(batch, DENSE_FEATURES),
    }
    return (features,)


def tower_inputs(batch: int, sequence: int) -> tuple[torch.Tensor, ...]:
    shapes = (batch, WIDTH), (batch, WIDTH), (batch, sequence, WIDTH), (batch, DENSE_FEATURES)
    return tuple(map(torch.randn, shapes))
