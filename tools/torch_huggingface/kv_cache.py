"""A KV cache of a fixed capacity. Its tensors are buffers, and so become the artifact's state."""

from typing import Any

import torch
from transformers import cache_utils

from torch_exporter.errors import ExportError

_ATTENTION_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class KvCache(torch.nn.Module):
    def __init__(self, example: Any, capacity: int) -> None:
        """Takes each layer's heads and widths from `example`, a cache that the model has filled."""
        super().__init__()
        if example is None:
            raise ExportError("the model has no KV cache. Declare it with torch_model.")
        layers = getattr(example, "layers", [example])
        if others := {type(x).__name__ for x in layers if type(x) not in _ATTENTION_LAYERS}:
            raise ExportError(
                f"the model keeps a {min(others)} between tokens, but huggingface_model knows only "
                "the KV cache of attention. Declare the model with torch_model."
            )
        self._capacity, self._count = capacity, len(layers)
        self._filled = [index for index, layer in enumerate(layers) if layer.is_initialized]
        for index in self._filled:
            for name in ("keys", "values"):
                batch, heads, _, width = getattr(layers[index], name).shape
                zeros = torch.zeros(batch, heads, capacity, width)
                self.register_buffer(f"{name}{index}", zeros, persistent=False)

    def writing_at(self, position: torch.Tensor) -> cache_utils.Cache:
        """Returns a cache for self-attention, which holds the tokens before `position`.

        A layer with a sliding window keeps all tokens too, and the model's mask applies the window.
        """
        layers: list[Any] = [cache_utils.StaticLayer(self._capacity) for _ in range(self._count)]
        for layer in layers:
            layer.cumulative_length = position.clone()
        return self._over_buffers(layers)

    def store(self, cache: Any) -> None:
        """Copies in the keys and values for cross-attention, with zeros after them."""
        for index in self._filled:
            for name in ("keys", "values"):
                tensor = getattr(cache.layers[index], name)
                padding = (0, 0, 0, self._capacity - tensor.shape[2])
                self.get_buffer(f"{name}{index}").copy_(torch.nn.functional.pad(tensor, padding))

    def stored(self) -> cache_utils.Cache:
        """Returns a cache for cross-attention, which holds what `store` was given."""
        return self._over_buffers([cache_utils.DynamicLayer() for _ in range(self._count)])

    def _over_buffers(self, layers: list[Any]) -> cache_utils.Cache:
        # It is made anew for each call, since tracing replaces the buffers.
        for index in self._filled:
            layer = layers[index]
            layer.keys = self.get_buffer(f"keys{index}")
            layer.values = self.get_buffer(f"values{index}")
            layer.device, layer.is_initialized = layer.keys.device, True
        return cache_utils.Cache(layers=layers)
