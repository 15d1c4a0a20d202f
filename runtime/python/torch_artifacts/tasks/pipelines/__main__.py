"""Runs an artifact's pipeline on text, an image or a sound file, and prints the answer."""

import argparse
import json
import os
import sys
from typing import Any

import transformers

import torch_artifacts
from torch_artifacts.tasks.description import Description


def main() -> None:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("artifact", help=argparse.SUPPRESS)
    parser.add_argument(
        "inputs", nargs="+", help="texts or files; to answer a question, it and then its context"
    )
    parser.add_argument(
        "--pair", action="store_true", help="score the first text with each other, as a reranker"
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        type=_keyword,
        metavar="NAME=VALUE",
        help="a keyword for the pipeline, such as max_new_tokens=64 or truncation=true",
    )
    options = parser.parse_intermixed_args()
    transformers.logging.set_verbosity_error()
    try:
        pipeline = torch_artifacts.pipeline(options.artifact)
        os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))
        _run(pipeline, options.inputs, options.pair, dict(options.set))
    except (torch_artifacts.LoadError, ValueError, TypeError) as error:
        sys.exit(f"error: {error}")


def _keyword(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} must have the form NAME=VALUE")
    try:
        return name, json.loads({"True": "true", "False": "false"}.get(value, value))
    except ValueError:
        return name, value


def _run(pipeline: Any, inputs: list[Any], is_pair: bool, keywords: dict[str, Any]) -> None:
    description = Description.of(pipeline.model.artifact.assets)
    first, *others = inputs
    if description.task == "question-answering" or is_pair:
        if not others:
            raise ValueError("give two texts: the question or query, and then the passage")
        keys = ("text", "text_pair") if is_pair else ("question", "context")
        inputs = [dict(zip(keys, (first, each), strict=True)) for each in others]
    for each in inputs:
        if description.modality != "text" and not os.path.isfile(each):
            raise ValueError(
                f"this model takes {description.modality} files, and there is no {each!r}"
            )
        if description.task == "text-generation":
            _stream(pipeline, each, keywords)
        else:
            answer = pipeline(each, **keywords)
            print(json.dumps(answer, ensure_ascii=False, default=lambda x: x.tolist()))


def _stream(pipeline: Any, text: str, keywords: dict[str, Any]) -> None:
    """Prints the text as it is generated. A chat model gets the prompt as a user's message."""
    tokenizer = pipeline.tokenizer
    prompt = [{"role": "user", "content": text}] if tokenizer.chat_template else text
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    # The pipeline would sample by default, whatever the model's own config says.
    do_sample = bool(pipeline.model.generation_config.do_sample)
    pipeline(prompt, streamer=streamer, **{"do_sample": do_sample} | keywords)


if __name__ == "__main__":
    main()
