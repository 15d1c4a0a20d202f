"""The pipeline for encoder-decoder generation, which transformers dropped in version 5."""

from typing import Any

import numpy
import transformers

from torch_artifacts.errors import InputError
from torch_artifacts.tasks.generation import DEFAULT_NEW_TOKENS
from torch_artifacts.tasks.pipelines.adapted import Adapted

_KEYS = {"summarization": "summary_text", "translation": "translation_text"}


class _Steps(transformers.Pipeline):
    _pipeline_calls_generate = True
    _default_generation_config = transformers.GenerationConfig(max_new_tokens=DEFAULT_NEW_TOKENS)
    model: Any
    tokenizer: Any

    def _sanitize_parameters(
        self,
        truncation: bool = False,
        src_lang: str | None = None,
        tgt_lang: str | None = None,
        clean_up_tokenization_spaces: bool = False,
        **generation: Any,
    ) -> Any:
        languages = {"src_lang": src_lang, "tgt_lang": tgt_lang}
        decoding = {"clean_up_tokenization_spaces": clean_up_tokenization_spaces}
        return {"truncation": truncation, **languages}, {**languages, **generation}, decoding

    def _task_settings(self, src_lang: str | None, tgt_lang: str | None) -> dict[str, Any]:
        """Returns the config's settings for this task. T5's have a prefix such as "summarize: "."""
        by_task = getattr(self.model.config, "task_specific_params", None) or {}
        key = f"translation_{src_lang}_to_{tgt_lang}" if self.task == "translation" else self.task
        pairs = [x.removeprefix("translation_") for x in by_task if x.startswith("translation_")]
        if self.task == "translation" and pairs and key not in by_task:
            raise InputError(f"pass src_lang and tgt_lang, for one of {', '.join(pairs)}")
        return dict(by_task.get(key, {}))

    def preprocess(self, text: Any, truncation: bool, **languages: Any) -> Any:
        if not isinstance(text, str):
            raise TypeError(f"it must be a str, and is a {type(text).__name__}")
        text = self._task_settings(**languages).get("prefix", "") + text
        options = {"truncation": truncation, "return_tensors": "pt", "verbose": False}
        # The tokenizer of a multilingual model, such as NLLB, marks the languages with tokens.
        translate = getattr(self.tokenizer, "_build_translation_inputs", None)
        if translate and (self.task == "translation" or any(languages.values())):
            return translate(text, **languages, **options)
        return self.tokenizer(text, **options)

    def generation_settings(self, inputs: Any, src_lang: Any, tgt_lang: Any) -> dict[str, Any]:
        """Returns what the task sets for generating, given the result of `preprocess`."""
        defaults = self._task_settings(src_lang, tgt_lang)
        defaults.pop("prefix", None)
        if "forced_bos_token_id" in inputs:
            defaults["forced_bos_token_id"] = int(numpy.ravel(inputs["forced_bos_token_id"])[0])
        return defaults

    def _forward(self, inputs: Any, src_lang: Any, tgt_lang: Any, **generation: Any) -> Any:
        defaults = self.generation_settings(inputs, src_lang, tgt_lang)
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        settings = self._prepare_generate_kwargs(defaults | generation)
        tokens = self.model.generate(input_ids=ids, attention_mask=mask, **settings)
        return {"tokens": tokens.reshape(len(ids), -1, tokens.shape[-1])}

    def postprocess(self, outputs: Any, **options: Any) -> list[dict[str, str]]:
        texts = self.tokenizer.decode(outputs["tokens"][0], skip_special_tokens=True, **options)
        return [{_KEYS.get(self.task, "generated_text"): text} for text in texts]


class TextToText(Adapted, _Steps):
    def __call__(self, inputs: Any, **kwargs: Any) -> Any:
        """Returns `[{"generated_text": ...}]`, with an entry for each text."""
        results = super().__call__(inputs, **kwargs)
        if isinstance(inputs, list) and all(len(each) == 1 for each in results):
            return [each[0] for each in results]
        return results
