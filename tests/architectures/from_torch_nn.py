"""Architectures that people write by hand from the layers of torch.nn."""

import torch
from architecture import BATCH, TEXT, add
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn


class _Written(nn.Module):
    def __init__(self, forward, layers):
        super().__init__()
        self.layers, self._forward = nn.ModuleList(layers()), forward

    def forward(self, *inputs):
        return self._forward(*self.layers, *inputs)


def _model(family, layers, inputs, dims):
    """Adds the decorated function, which takes the layers and then the inputs."""
    return lambda forward: add(
        forward.__name__.strip("_"),
        family,
        "torch.nn",
        lambda: _Written(forward, layers),
        inputs,
        dims,
    )


def _tokens(batch, seq):
    return torch.randint(1, 50, (batch, seq))


@_model(
    "text",
    lambda: [nn.Embedding(50, 8), nn.LSTM(8, 8, 2, batch_first=True), nn.Linear(8, 50)],
    _tokens,
    TEXT,
)
def _lstm_language_model(embed, lstm, head, tokens):
    states, last = lstm(embed(tokens))
    return head(states), last


@_model(
    "text",
    lambda: [
        nn.Embedding(50, 8),
        nn.LSTM(8, 8, batch_first=True, bidirectional=True),
        nn.Linear(16, 5),
    ],
    lambda batch, seq: (_tokens(batch, seq), torch.randint(seq, (batch,)) + 1),
    TEXT,
)
def _packed_bilstm_tagger(embed, lstm, head, tokens, lengths):
    states, _ = lstm(rnn.pack_padded_sequence(embed(tokens), lengths, True, enforce_sorted=False))
    return head(rnn.pad_packed_sequence(states, True)[0])


@_model(
    "text",
    lambda: [nn.Embedding(50, 16), nn.Transformer(16, 2, 1, 1, 32, batch_first=True)],
    _tokens,
    TEXT,
)
def _transformer(embed, transformer, tokens):
    mask = transformer.generate_square_subsequent_mask(tokens.shape[1])
    return transformer(embed(tokens), embed(tokens.flip(1)), tgt_mask=mask, tgt_is_causal=True)


@_model(
    "mixture of experts",
    lambda: [nn.Linear(8, 3), nn.ModuleList(nn.Linear(8, 8) for _ in range(3))],
    lambda batch, seq: torch.randn(batch, seq, 8),
    TEXT,
)
def _top_2_router(gate, experts, x):
    rows = x.flatten(0, 1)
    weights, chosen = gate(rows).softmax(-1).topk(2)
    result = torch.zeros_like(rows)
    for number, expert in enumerate(experts):
        row, place = torch.where(chosen == number)
        result[row] += expert(rows[row]) * weights[row, place, None]
    return result.view_as(x)


@_model(
    "state space",
    lambda: [nn.Linear(8, 2), nn.Linear(8, 8)],
    lambda batch, seq: torch.randn(batch, seq, 8),
    TEXT,
)
def _s4d(poles, mix, x):
    length = x.shape[1]
    rates = torch.complex(-poles.weight[0].exp(), poles.weight[1])
    kernel = (rates * torch.arange(length)[:, None]).exp().real
    spectrum = torch.fft.rfft(x, 2 * length, 1) * torch.fft.rfft(kernel, 2 * length, 0)
    return mix(torch.fft.irfft(spectrum, 2 * length, 1)[:, :length])


@_model(
    "segmentation",
    lambda: [
        nn.Conv2d(3, 8, 3, padding=1),
        nn.Conv2d(8, 8, 3, padding=1),
        nn.ConvTranspose2d(8, 8, 2, 2),
        nn.Conv2d(16, 2, 1),
    ],
    lambda batch, side: torch.randn(batch, 3, side, side),
    BATCH | {"side": (16, 24, 64)},
)
def _unet(first, bottom, up, head, x):
    skip = first(x).relu()
    raised = up(bottom(functional.max_pool2d(skip, 2)).relu())
    missing = skip.shape[2] - raised.shape[2]
    return head(torch.cat([skip, functional.pad(raised, (0, missing, 0, missing))], 1))


@_model(
    "segmentation",
    lambda: [nn.Conv3d(1, 4, 3, padding=1), nn.InstanceNorm3d(4), nn.ConvTranspose3d(4, 2, 2, 2)],
    lambda batch, depth: torch.randn(batch, 1, 2 * depth, 8, 8),
    BATCH | {"depth": (1, 3, 8)},
)
def _vnet(first, norm, up, x):
    return up(functional.max_pool3d(norm(first(x)).relu(), 2)) + x


@_model(
    "speech",
    lambda: [nn.Conv1d(33, 8, 3, padding=1), nn.GRU(8, 8, bidirectional=True), nn.Linear(16, 9)],
    lambda batch, samples: torch.randn(batch, samples),
    BATCH | {"samples": (128, 300, 2000)},
)
def _deep_speech(convolution, gru, head, wave):
    spectrum = torch.stft(wave, 64, 32, window=torch.hann_window(64), return_complex=True).abs()
    return head(gru(convolution(spectrum.log1p()).permute(2, 0, 1))[0]).log_softmax(-1)


@_model(
    "speech",
    lambda: [
        nn.ConvTranspose1d(8, 4, 8, 4, 2),
        nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3, padding=3, dilation=3)),
    ],
    lambda batch, frames: torch.randn(batch, 8, frames),
    BATCH | {"frames": (1, 9, 64)},
)
def _hifi_gan(up, residual, mel):
    x = up(mel)
    return (x + residual(functional.leaky_relu(x))).tanh()


def _bags(batch, count):
    offsets = torch.randint(count + 1, (batch,)).sort().values * (torch.arange(batch) > 0)
    return torch.randn(batch, 8), torch.randint(50, (count,)), offsets


@_model(
    "recommendation",
    lambda: [
        nn.Linear(8, 8),
        nn.EmbeddingBag(50, 8, mode="sum"),
        nn.EmbeddingBag(50, 8),
        nn.Linear(11, 1),
    ],
    _bags,
    BATCH | {"count": (1, 9, 64)},
)
def _dlrm(bottom, first, second, top, dense, ids, offsets):
    features = torch.stack([bottom(dense), first(ids, offsets), second(ids, offsets)], 1)
    rows, columns = torch.tril_indices(3, 3, -1)
    return top(torch.cat([features[:, 0], (features @ features.mT)[:, rows, columns]], 1)).sigmoid()


@_model(
    "recommendation",
    lambda: [nn.Embedding(50, 4), nn.Linear(20, 1)],
    lambda batch: _tokens(batch, 5),
    BATCH,
)
def _deep_fm(embed, deep, fields):
    x = embed(fields)
    return (x.sum(1).square() - x.square().sum(1)).sum(1) / 2 + deep(x.flatten(1)).squeeze()


@_model(
    "recommendation",
    lambda: [nn.Embedding(50, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)],
    _tokens,
    TEXT,
)
def _sasrec(items, layer, history):
    mask = torch.ones(history.shape[1], history.shape[1], dtype=torch.bool).triu(1)
    return (layer(items(history), mask)[:, -1] @ items.weight.T).topk(5)


def _graph(nodes, edges):
    return torch.randn(nodes, 8), torch.randint(nodes, (2, edges))


_GRAPH = {"nodes": (1, 9, 50), "edges": (0, 20, 200)}


@_model("graphs", lambda: [nn.Linear(8, 4)], _graph, _GRAPH)
def _gcn(linear, x, edges):
    loops = torch.arange(x.shape[0]).expand(2, -1)
    source, target = torch.cat([edges[:, edges[0] != edges[1]], loops], 1)
    scale = torch.zeros(x.shape[0]).index_add(0, target, torch.ones_like(target).float()).rsqrt()
    messages = linear(x)[source] * (scale[source] * scale[target])[:, None]
    return x.new_zeros(x.shape[0], 4).index_add(0, target, messages)


@_model("graphs", lambda: [nn.Linear(16, 1)], _graph, _GRAPH)
def _gat(attention, x, edges):
    source, target = edges
    scores = functional.leaky_relu(attention(torch.cat([x[source], x[target]], 1)))[:, 0]
    zeros = x.new_zeros(x.shape[0])
    scores = (
        scores - zeros.scatter_reduce(0, target, scores, "amax", include_self=False)[target]
    ).exp()
    weights = scores / zeros.scatter_add(0, target, scores)[target]
    return torch.zeros_like(x).index_add(0, target, x[source] * weights[:, None])


@_model("graphs", lambda: [nn.Linear(16, 4)], _graph, _GRAPH)
def _graph_sage(linear, x, edges):
    target = edges[1, :, None].expand(-1, 8)
    means = torch.zeros_like(x).scatter_reduce(0, target, x[edges[0]], "mean", include_self=False)
    return functional.normalize(linear(torch.cat([x, means], 1)))


@_model(
    "graphs",
    lambda: [nn.Linear(6, 8)],
    lambda batch, points: torch.randn(batch, points, 3),
    BATCH | {"points": (4, 12, 64)},
)
def _edge_conv(linear, points):
    nearest = torch.cdist(points, points).topk(4, largest=False).indices
    neighbours = points[torch.arange(points.shape[0])[:, None, None], nearest]
    centers = points[:, :, None].expand_as(neighbours)
    return linear(torch.cat([centers, neighbours - centers], -1)).amax(2)
