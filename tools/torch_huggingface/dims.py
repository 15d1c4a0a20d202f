"""Finds the sizes that a model takes, and applies the user's `dims` to them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch_artifacts.tasks.pipelines.processors import padding_token
from torch_exporter.errors import ExportError
from torch_huggingface.repository import Repository
from torch_huggingface.samples import Media, Texts
from torch_huggingface.tasks import Task

Dims = dict[str, tuple[int, int, int]]
# Tests run each dim at its maximum, and ExecuTorch plans its memory for all the maxima at once.
_MOST_TOKENS = 2048
_MOST_TOKENS_IN_A_BATCH = 16_384
_MOST_IN_A_BATCH = 32
_TOKENS_WITHOUT_A_LIMIT = 512  # For relative positions, as in T5.
_PREFILL_CHUNK = 256  # A longer prompt takes several calls.


def resolve(
    repository: Repository,
    task: Task,
    model: Any,
    samples: Texts | Media,
    given: Mapping[str, Sequence[int]],
) -> Dims:
    """Returns (min, typical, max) for each dim. A generator's include `context`."""
    dims: Dims = dict(samples.dims) if isinstance(samples, Media) else {}
    limit = _position_limit(model)
    for name in ("tokens", "context"):
        if limit and name in given and given[name][-1] > limit:
            raise ExportError(f"`dims`: {name} may be at most {limit}, the model's last position.")
    if isinstance(samples, Texts) and task.name != "text-generation":
        stated = repository.read_json("sentence_bert_config.json", {}).get("max_seq_length")
        stated = stated if task.embeds else None
        trained = stated or repository.processor("text").model_max_length
        # A tokenizer without a limit states an enormous one.
        known = [each for each in (limit, trained) if each and each < 2**31]
        dims["tokens"] = _up_to(min(*known or [_TOKENS_WITHOUT_A_LIMIT], _MOST_TOKENS), typical=64)
    if task.generates:
        default = min(limit or _TOKENS_WITHOUT_A_LIMIT, _MOST_TOKENS)
        context = given.get("context", [default])[-1]
        typical = 4 if model.config.is_encoder_decoder else 64
        dims["prompt"] = _up_to(min(context, _PREFILL_CHUNK), typical)
        dims["context"] = context, context, context
        if given.get("prompt", [0])[-1] > context:
            raise ExportError(f"`dims`: prompt may be at most {context}, the size of the context.")
        if "batch" in given and task.name == "text-generation":
            # Sequences end one by one, so every smaller batch is needed too.
            slots, given = given["batch"][-1], {x: y for x, y in given.items() if x != "batch"}
            if slots < 1:
                raise ExportError("`dims`: batch must be 1 or more.")
            dims |= {"batch": (1, slots, slots)} if slots > 1 else {}
    else:
        tokens = given.get("tokens", dims.get("tokens", [0]))[-1]
        dims = {"batch": _batch(task, model, samples, tokens), **dims}
    for name, (low, typical, high) in given.items():
        if name not in dims:
            raise ExportError(f"`dims` names '{name}', but this model has {', '.join(dims)}.")
        if low < 1:
            raise ExportError(f"`dims`: {name} must start at 1 or more.")
        dims[name] = low, typical, high
    return dims


def _batch(task: Task, model: Any, samples: Texts | Media, tokens: int) -> tuple[int, int, int]:
    if isinstance(samples, Media):
        # Padding would change the results for images or sounds of different sizes.
        return (1, 1, 1) if samples.dims else (1, 2, _MOST_IN_A_BATCH)
    if padding_token(model.config, task.name, samples.names) is None:
        return 1, 1, 1
    return _up_to(max(1, min(_MOST_TOKENS_IN_A_BATCH // tokens, _MOST_IN_A_BATCH)), typical=2)


def _up_to(most: int, typical: int) -> tuple[int, int, int]:
    return 1, min(typical, most), most


def _position_limit(model: Any) -> int | None:
    """Returns how many positions the model has, or None if it states no limit."""
    for name, module in model.named_modules():
        # RoBERTa and its kin start their positions after the padding index.
        if name.endswith("position_embeddings") and getattr(module, "padding_idx", None):
            return int(module.num_embeddings - module.padding_idx - 1)
    config = model.config.get_text_config(decoder=True)
    names = "max_position_embeddings", "max_target_positions"
    return next((x for name in names if (x := getattr(config, name, None)) and x > 0), None)
