"""A KV cache of a fixed capacity. Its tensors are buffers, and so become the artifact's state."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import cache_utils, masking_utils

from torch_exporter.errors import ExportError

_ATTENTION_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class KvCache(torch.nn.Module):
    def __init__(self, example: Any, capacity: int, slots: int = 1) -> None:
        """Takes each layer's heads and widths from `example`, a cache that the model has filled.

        Each slot holds one sequence of up to `capacity` tokens.
        """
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
                _, heads, _, width = getattr(layers[index], name).shape
                zeros = torch.zeros(slots, heads, capacity, width)
                self.register_buffer(f"{name}{index}", zeros, persistent=False)

    def clear(self) -> None:
        for buffer in self.buffers():
            buffer.zero_()

    def writing_at(self, position: torch.Tensor, slots: torch.Tensor | None) -> cache_utils.Cache:
        """Returns a cache for self-attention, which holds the tokens before `position`.

        With `slots`, each item of the batch has one of them, and may have its own position.
        A layer with a sliding window keeps all tokens too, and the model's mask applies the window.
        """
        layers = [_Layer(self._capacity, position, slots) for _ in range(self._count)]
        return self._over_buffers(layers, lambda buffer: buffer)

    def store(self, cache: Any) -> None:
        """Copies in the keys and values for cross-attention, with zeros after them."""
        for index in self._filled:
            for name in ("keys", "values"):
                tensor = getattr(cache.layers[index], name)
                padding = (0, 0, 0, self._capacity - tensor.shape[2])
                self.get_buffer(f"{name}{index}").copy_(torch.nn.functional.pad(tensor, padding))

    def stored(self) -> cache_utils.Cache:
        """Returns a cache for cross-attention, which holds what `store` was given."""
        layers = [cache_utils.DynamicLayer() for _ in range(self._count)]
        return self._over_buffers(layers, torch.Tensor.float)

    def _over_buffers(self, layers: list[Any], read: Callable[[Any], Any]) -> cache_utils.Cache:
        # It is made anew for each call, since tracing replaces the buffers.
        for index in self._filled:
            layer = layers[index]
            layer.keys = read(self.get_buffer(f"keys{index}"))
            layer.values = read(self.get_buffer(f"values{index}"))
            layer.device, layer.is_initialized = layer.keys.device, True
        return cache_utils.Cache(layers=layers)


class _Layer(cache_utils.StaticLayer):
    def __init__(self, capacity: int, position: torch.Tensor, slots: torch.Tensor | None) -> None:
        super().__init__(capacity)
        self.cumulative_length, self._slots = position, slots

    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        start, count = self.cumulative_length, key_states.shape[-2]
        self.cumulative_length = start + count
        positions = start[..., None] + torch.arange(count)
        keys = self._write(self.keys, key_states, positions)
        return keys, self._write(self.values, value_states, positions)

    def _write(self, buffer: Any, new: torch.Tensor, positions: torch.Tensor) -> Any:
        if self._slots is None:
            return buffer.index_copy_(2, positions, new.to(buffer.dtype)).to(new.dtype)
        # A negative position must be out of range, and not count from the end.
        positions = torch.where(positions < 0, self.max_cache_len, positions)
        buffer[self._slots[:, None], :, positions] = new.transpose(1, 2).to(buffer.dtype)
        return buffer.index_select(0, self._slots).to(new.dtype)


def _mask_at_own_positions(make_mask: Callable[..., Any], /, **options: Any) -> Any:
    """Lets each item of a batch have its own position, where transformers has one for all."""
    offsets = options.get("q_offset")
    if isinstance(offsets, torch.Tensor) and offsets.dim():
        is_seen = options["mask_function"]
        options |= {
            "allow_is_causal_skip": False,
            "mask_function": lambda item, head, at, key: is_seen(
                item, head, at + offsets[item], key
            ),
            "q_offset": 0,
        }
    return make_mask(**options)


for _name, _make in ("eager", masking_utils.eager_mask), ("sdpa", masking_utils.sdpa_mask):
    masking_utils.AttentionMaskInterface.register(
        _name, functools.partial(_mask_at_own_positions, _make)
    )
