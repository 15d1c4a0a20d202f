"""Writes LSTM, GRU and RNN as a `scan` over time. torch unrolls them, which fixes the length."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from torch_exporter.capture.bounds import require_at_most

MODES = ("lstm", "gru", "rnn_tanh", "rnn_relu")  # These are also the names of ATen's operators.
_LAYOUT = "packed_layout"  # The attribute of a traced `batch_sizes` that holds its `_Packing`.


def _cell(
    mode: str, from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]
) -> list[Tensor]:
    if mode == "lstm":
        write, forget, candidate, read = (from_input + from_hidden).chunk(4, 1)
        cell = forget.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
        return [read.sigmoid() * cell.tanh(), cell]
    if mode == "gru":
        (*gates, new), (*hidden_gates, hidden_new) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
        reset, update = ((x + y).sigmoid() for x, y in zip(gates, hidden_gates, strict=True))
        candidate = (new + reset * hidden_new).tanh()
        return [candidate + update * (state[0] - candidate)]
    return [(torch.tanh if mode == "rnn_tanh" else torch.relu)(from_input + from_hidden)]


def _direction(
    scan: Any,
    mode: str,
    x: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    mask: Tensor | None,
) -> tuple[Tensor, list[Tensor]]:
    """Runs one direction of one layer. Where `mask` is false, the state stays as it is."""
    input_weight, hidden_weight, *rest = weights
    input_bias = rest.pop(0) if has_biases else None
    sequences = [functional.linear(x, input_weight, input_bias), *([] if mask is None else [mask])]

    def step(*operands: Tensor) -> list[Tensor]:
        given = iter(operands)
        old = list(itertools.islice(given, len(state)))
        from_input, is_active = next(given), None if mask is None else next(given)
        from_hidden = functional.linear(old[0], next(given), next(given) if has_biases else None)
        new = _cell(mode, from_input, from_hidden, old)
        for projection in given:
            new[0] = functional.linear(new[0], projection)
        if is_active is not None:
            new = [torch.where(is_active[:, None], *pair) for pair in zip(new, old, strict=True)]
        return [*new, new[0].clone()]

    initial = [each.clone(memory_format=torch.contiguous_format) for each in state]
    *final, outputs = scan(step, initial, sequences, (hidden_weight, *rest))
    return outputs, final


def run(
    mode: str,
    x: Tensor,
    hidden: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    _dropout: float,
    _training: bool,
    bidirectional: bool,
    batch_first: bool,
    mask: Tensor | None = None,
    scan: Any = torch.ops.higher_order.scan,
) -> tuple[Tensor, ...]:
    """Does what the ATen operator `mode` does in eval mode."""
    states, directions = [hidden] if isinstance(hidden, Tensor) else hidden, 1 + bidirectional
    count, finals = len(weights) // (layers * directions), []
    x = x.transpose(0, 1) if batch_first else x
    for layer in range(layers):
        outputs = []
        for is_backward in range(directions):
            number = layer * directions + is_backward
            ordered: Any = (lambda t: t if t is None else t.flip(0)) if is_backward else lambda t: t
            state, own = [each[number] for each in states], weights[number * count :][:count]
            output, final = _direction(
                scan, mode, ordered(x), state, own, has_biases, ordered(mask)
            )
            outputs.append(ordered(output))
            finals.append(final)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


@dataclasses.dataclass(frozen=True)
class _Packing:
    """Where a packed sequence's rows lie in the padded tensor, which is (time, batch, ...)."""

    mask: Tensor
    positions: Tensor  # Those of the flattened mask's true elements.

    @classmethod
    def of(cls, batch_sizes: Tensor) -> "_Packing":
        if hasattr(batch_sizes, _LAYOUT):
            return getattr(batch_sizes, _LAYOUT)  # type: ignore[no-any-return]
        batch: Any = batch_sizes[0].item()
        torch._check(batch >= 1)
        return cls.of_mask(torch.arange(batch) < batch_sizes[:, None])

    @classmethod
    def of_mask(cls, mask: Tensor) -> "_Packing":
        return cls(mask, mask.flatten().nonzero()[:, 0])

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.positions)

    def pad(self, data: Tensor, value: float = 0) -> Tensor:
        table = torch.cat([data.new_full([1, *data.shape[1:]], value), data])
        rows = self.mask.flatten().cumsum(0) * self.mask.flatten()
        return table.index_select(0, rows).view(*self.mask.shape, *data.shape[1:])


def _pack_padded(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    earlier = torch.cat([lengths.new_full([1], x.shape[0]), lengths])[: lengths.shape[0]]
    is_valid = ((lengths >= 1) & (lengths <= earlier)).all()
    torch._assert_async(is_valid, "the lengths to pack are unsorted, or out of range")
    packing = _Packing.of_mask(torch.arange(x.shape[0])[:, None] < lengths)
    longest: Any = lengths[0].item()
    torch._check(longest >= 1)
    require_at_most(longest, x.shape[0])
    batch_sizes = packing.mask.sum(1)[:longest]
    setattr(batch_sizes, _LAYOUT, packing)
    return packing.pack(x), batch_sizes


def _pad_packed(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, length: int
) -> tuple[Tensor, Tensor]:
    packing = _Packing.of(batch_sizes)
    padded = packing.pad(data, value)
    padded = torch.cat([padded, padded.new_full([1, *padded.shape[1:]], value)])
    padded = padded.index_select(0, torch.arange(length).clamp(max=packing.mask.shape[0]))
    return padded.transpose(0, 1) if batch_first else padded, packing.mask.sum(0)


def _forward(original: Callable[..., Any], layer: Any, input: Any, hx: Any = None) -> Any:
    """Runs a packed sequence through a layer, whose own code would fix the batch size."""
    if not isinstance(input, PackedSequence):
        return original(layer, input, hx)
    layer._update_flat_weights()
    packing, is_lstm = _Packing.of(input.batch_sizes), layer.mode == "LSTM"
    if hx is None:
        shape = layer.num_layers * (1 + layer.bidirectional), packing.mask.shape[1]
        widths = layer.proj_size or layer.hidden_size, layer.hidden_size
        zeros = [input.data.new_zeros(*shape, width) for width in widths]
        hx = zeros if is_lstm else zeros[0]
    arguments = [layer.permute_hidden(hx, input.sorted_indices), layer._flat_weights, layer.bias]
    arguments += [layer.num_layers, 0, False, layer.bidirectional, False, packing.mask]
    output, *final = run(layer.mode.lower(), packing.pad(input.data), *arguments)
    hidden = layer.permute_hidden(tuple(final) if is_lstm else final[0], input.unsorted_indices)
    return PackedSequence(packing.pack(output), *input[1:]), hidden


def _if_length_is_dynamic(mode: str, x: Tensor, *arguments: Any) -> Any:
    *_, dropout, training, _, batch_first = arguments
    if isinstance(x.shape[int(batch_first)], int) or (dropout and training):
        return getattr(torch, mode)(x, *arguments)
    return run(mode, x, *arguments)


@contextlib.contextmanager
def traced_as_loops() -> Iterator[None]:
    """Replaces the functions of the private `torch._VF`, through which torch.nn calls ATen."""
    functions: dict[str, Any] = {x: functools.partial(_if_length_is_dynamic, x) for x in MODES}
    functions |= {"_pack_padded_sequence": _pack_padded, "_pad_packed_sequence": _pad_packed}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(vars(torch._VF), functions))
        for layer in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN):
            forward = _as_method(layer.forward)
            stack.enter_context(mock.patch.object(layer, "forward", forward))
        yield


def _as_method(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda layer, input, hx=None: _forward(original, layer, input, hx)
