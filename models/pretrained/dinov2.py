"""facebook/dinov2-small, a vision transformer by Meta AI, under Apache-2.0."""

import torch
import transformers


def make_model() -> torch.nn.Module:
    # It was trained on larger images, so its position embeddings are resized on each call.
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    return transformers.Dinov2Model(config)


def get_inputs(batch: int) -> dict[str, torch.Tensor]:
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}
