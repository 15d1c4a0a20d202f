"""The networks of the inference benchmark. Weights are random, since speed does not depend on them.

Each takes positional tensors and returns one tensor, so that every engine can export it.
"""

import itertools

import torch
from torch import Tensor, nn

_VOCABULARY = 30522
_TABLES, _TABLE_ROWS, _FEATURES = 26, 20_000, 64


def _with_fitted_batch_norms(model: nn.Module, example: Tensor) -> nn.Module:
    """Keeps activations near 1. Otherwise they shrink to denormal numbers, which are slow."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
            nn.init.uniform_(layer.weight, 0.2, 0.4)
            nn.init.uniform_(layer.bias, 0.2, 0.4)
    with torch.no_grad():
        model.train()(example)
    return model.eval()


def classifier(architecture: str) -> nn.Module:
    import timm

    return _with_fitted_batch_norms(timm.create_model(architecture), *images(4))


def images(batch: int) -> tuple[Tensor]:
    return (torch.randn(batch, 3, 224, 224),)


def _two_convolutions(inputs: int, outputs: int) -> nn.Module:
    layers = (
        (nn.Conv2d(each, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())
        for each in (inputs, outputs)
    )
    return nn.Sequential(*itertools.chain(*layers))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        widths = [32, 64, 128, 256]
        self.down = nn.ModuleList(map(_two_convolutions, [3, *widths], widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(2 * x, x, 2, 2) for x in widths[-2::-1])
        self.merge = nn.ModuleList(_two_convolutions(2 * x, x) for x in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 4, 1)
        _with_fitted_batch_norms(self, *small_images(2))

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(x := block(nn.functional.max_pool2d(x, 2) if skips else x))
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = merge(torch.cat([skip, up(x)], 1))
        masks: Tensor = self.head(x)
        return masks


def small_images(batch: int) -> tuple[Tensor]:
    return (torch.randn(batch, 3, 128, 128),)


class TextEncoder(nn.Module):
    def __init__(self, architecture: str, **config: int) -> None:
        import transformers

        super().__init__()
        settings = transformers.AutoConfig.for_model(architecture, **config)
        self.encoder = transformers.AutoModel.from_config(settings)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        tokens: Tensor = self.encoder(ids, mask).last_hidden_state
        return (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def texts(batch: int, tokens: int) -> tuple[Tensor, Tensor]:
    """Returns token ids and their mask. Every text but the first is padded."""
    lengths = torch.randint(tokens // 2, tokens + 1, (batch, 1))
    lengths[0] = tokens
    mask = (torch.arange(tokens) < lengths).long()
    return torch.randint(_VOCABULARY, (batch, tokens)) * mask, mask


class SpeechEncoder(nn.Module):
    """The encoder of Whisper tiny, for 10 seconds of sound."""

    def __init__(self) -> None:
        import transformers

        super().__init__()
        config = transformers.WhisperConfig(max_source_positions=500, decoder_layers=0)
        self.encoder = transformers.WhisperModel(config).encoder

    def forward(self, spectrograms: Tensor) -> Tensor:
        frames: Tensor = self.encoder(spectrograms).last_hidden_state
        return frames


def spectrograms(batch: int) -> tuple[Tensor]:
    return (torch.randn(batch, 80, 1000),)


class Tagger(nn.Module):
    """A bidirectional LSTM of two layers, with a label for each step."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(128, 256, 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(512, 32)

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self.head(self.lstm(x)[0])
        return scores


def sequences(batch: int, steps: int) -> tuple[Tensor]:
    return (torch.randn(batch, steps, 128),)


def _perceptron(*widths: int) -> nn.Sequential:
    layers = ((nn.Linear(*pair), nn.ReLU()) for pair in itertools.pairwise(widths))
    return nn.Sequential(*itertools.chain(*layers))


class Recommender(nn.Module):
    """DLRM: embeddings and dense features meet in dot products, which a perceptron scores."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(_TABLE_ROWS, _FEATURES) for _ in range(_TABLES))
        self.bottom = _perceptron(13, 512, 256, _FEATURES)
        self.top = _perceptron(_FEATURES + (_TABLES + 1) ** 2, 1024, 512, 256)
        self.head = nn.Linear(256, 1)

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        dense = self.bottom(dense)
        found = [table(ids[:, number]) for number, table in enumerate(self.tables)]
        features = torch.stack([dense, *found], 1)
        products = (features @ features.transpose(1, 2)).flatten(1) / _FEATURES
        return torch.sigmoid(self.head(self.top(torch.cat([dense, products], 1))))


def clicks(batch: int) -> tuple[Tensor, Tensor]:
    return torch.randn(batch, 13), torch.randint(_TABLE_ROWS, (batch, _TABLES))
