"""Pools token vectors into one for each text, as sentence-transformers' modules.json says."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from torch_exporter.errors import ExportError, while_doing
from torch_exporter.model import checkpoint_files
from torch_huggingface.repository import HOW_TO_ADD, Repository

Tensor = torch.Tensor


def _total(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights).sum(1)


def _mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return _total(tokens, weights) / weights.sum(1).clamp(min=1e-9)


def _numbered(mask: Tensor) -> Tensor:
    """Returns 1, 2, 3 and so on for the tokens of each text, and 0 for its padding."""
    return mask.cumsum(1) * mask


# Each takes [batch, tokens, width] and a mask of [batch, tokens, 1]. Several are concatenated in
# this order. The second name is the mode's flag in older configs.
_MODES: dict[tuple[str, str], Callable[[Tensor, Tensor], Tensor]] = {
    ("cls", "cls_token"): lambda x, mask: _total(x, _numbered(mask) == 1),
    ("max", "max_tokens"): lambda x, mask: x.masked_fill(mask == 0, -1e9).amax(1),
    ("mean", "mean_tokens"): _mean,
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"): lambda x, mask: (
        _total(x, mask) / mask.sum(1).clamp(min=1e-9).sqrt()
    ),
    ("weightedmean", "weightedmean_tokens"): lambda x, mask: _mean(x, _numbered(mask)),
    ("lasttoken", "lasttoken"): lambda x, mask: _total(
        x, _numbered(mask) == mask.sum(1, keepdim=True)
    ),
}
_BY_NAME = {name: function for (name, _), function in _MODES.items()}
_ONE_TOKEN = (["cls"], ["lasttoken"])  # A prompt makes no difference to these.


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors)


class Pooling(nn.Module):
    """Without modules.json it takes the mean, as sentence-transformers does."""

    def __init__(self, repository: Repository) -> None:
        super().__init__()
        self._modes, self.layers = ["mean"], nn.Sequential()
        modules = repository.read_json("modules.json", [])
        if len(modules) > 1 and not any(each["type"].endswith(".Pooling") for each in modules):
            raise ExportError(
                "modules.json has no Pooling, so the model gives no single vector for a text. "
                "Declare it with torch_model."
            )
        for module in modules:
            kind, path = module["type"].rpartition(".")[2], module["path"]
            if kind == "Pooling":
                self._modes = _modes(repository.read_json(f"{path}/config.json"))
            elif kind == "Dense":
                self.layers.extend(_dense(repository, path))
            elif kind == "Normalize":
                self.layers.append(_Normalize())
            elif kind not in ("Transformer", "Dropout"):
                raise ExportError(
                    f"modules.json names {module['type']}, but huggingface_model knows only "
                    "Transformer, Pooling, Dense and Normalize. Declare the model with torch_model."
                )

    def forward(self, tokens: Tensor, attention_mask: Tensor | None) -> Tensor:
        mask = torch.ones_like(tokens[..., 0]) if attention_mask is None else attention_mask
        mask = mask[..., None].to(tokens.dtype)
        pooled = torch.cat([_BY_NAME[name](tokens, mask) for name in self._modes], 1)
        vectors: Tensor = self.layers(pooled)
        return vectors


def text_settings(repository: Repository) -> dict[str, Any]:
    """Returns what sentence-transformers does to a text before it tokenizes it."""
    model = repository.read_json("config_sentence_transformers.json", {})
    prompts = {name: text or "" for name, text in (model.get("prompts") or {}).items()}
    for module in repository.read_json("modules.json", []):
        if module["type"].endswith(".Pooling") and any(prompts.values()):
            config = repository.read_json(f"{module['path']}/config.json")
            if not config.get("include_prompt", True) and _modes(config) not in _ONE_TOKEN:
                raise ExportError(
                    "the model leaves its prompts out of pooling, which huggingface_model cannot "
                    "do. Declare the model with torch_model."
                )
    lower_case = repository.read_json("sentence_bert_config.json", {}).get("do_lower_case", False)
    default = model.get("default_prompt_name")
    return {"lower_case": lower_case, "prompts": prompts, "default_prompt": default}


def _modes(config: Mapping[str, Any]) -> list[str]:
    flagged = [name for name, flag in _MODES if config.get(f"pooling_mode_{flag}")]
    stated = config.get("pooling_mode") or flagged
    names = [stated] if isinstance(stated, str) else list(stated)
    if not names or not set(names) <= _BY_NAME.keys():
        raise ExportError(f"the pooling mode is {names}, but must be among {list(_BY_NAME)}.")
    return names


def _dense(repository: Repository, path: str) -> list[nn.Module]:
    config = repository.read_json(f"{path}/config.json")
    if config.get("use_residual"):
        raise ExportError(f"{path} has a residual connection. Declare the model with torch_model.")
    files = [repository.folder / path / x for x in ("model.safetensors", "pytorch_model.bin")]
    if not (files := [each for each in files if each.exists()][:1]):
        raise ExportError(f"the model lacks {path}/model.safetensors. {HOW_TO_ADD}")
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    with while_doing(f"loading {path}"):
        nn.ModuleDict({"linear": linear}).load_state_dict(checkpoint_files.read(files)[0])
    # The config names a class to import. Only torch.nn's own are taken.
    name = config.get("activation_function", "torch.nn.Tanh")
    activation: Any = getattr(nn, name.rpartition(".")[2], None)
    if not name.startswith("torch.nn.") or not callable(activation):
        raise ExportError(f"{path} has the activation {name}, which is not in torch.nn.")
    return [linear, activation()]
