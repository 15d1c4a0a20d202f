"""sentence-transformers/all-MiniLM-L6-v2, by the Sentence Transformers team, under Apache-2.0."""

import torch
import transformers

VOCABULARY = 30522


class Embedder(transformers.BertModel):
    """Returns one unit vector for each text. It is a subclass so that checkpoint keys match."""

    def __init__(self) -> None:
        super().__init__(
            transformers.BertConfig(
                vocab_size=VOCABULARY,
                hidden_size=384,
                num_hidden_layers=6,
                num_attention_heads=12,
                intermediate_size=1536,
            )
        )

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        tokens = super().forward(input_ids, attention_mask).last_hidden_state
        total = (tokens * attention_mask[..., None]).sum(dim=1)
        return torch.nn.functional.normalize(total / attention_mask.sum(dim=1, keepdim=True))


def get_inputs(batch: int, tokens: int) -> dict[str, torch.Tensor]:
    """Returns a batch in which the first text has the full length, and the others are padded."""
    lengths = torch.randint(1, tokens + 1, (batch, 1))
    lengths[0] = tokens
    mask = (torch.arange(tokens) < lengths).long()
    return {"input_ids": torch.randint(VOCABULARY, (batch, tokens)) * mask, "attention_mask": mask}
