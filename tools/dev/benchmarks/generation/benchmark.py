"""Compares a language model's speed, size and perplexity on TVM and on llama.cpp."""

import argparse
import statistics
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import tabulate

from benchmarks.generation import engines, llama_cpp_engine

_FORMATS = {"float32": "F32", "int8": "Q8_0", "int4": "Q4_0"}
_CONTEXT, _LENGTHS, _ROUNDS, _SCORED = 2048, (64, 1500), 3, 1024


def main() -> None:
    # Each engine's process imports this module too, and must not get these.
    import torch
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, required=True, help="the model's config.json")
    parser.add_argument("--artifacts", required=True, help="their path, with {} for the format")
    parser.add_argument("--work", type=Path, required=True, help="a folder that keeps llama.cpp")
    parser.add_argument("--formats", nargs="+", choices=_FORMATS, required=True)
    parser.add_argument("--machine-limits", required=True, help="the program of that name")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    llama_cpp_engine.install(options.work / "site")
    folder = options.config.parent
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # Python's own manual is a long English text that every installation has.
    text = topics["execmodel"] + topics["objects"]
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    with torch.no_grad():
        wanted = model(torch.tensor([tokens[:_SCORED]])).logits[0].log_softmax(1)
    following = torch.tensor(tokens[1 : _SCORED + 1])
    # Random weights predict no text, so rounding them shows nothing.
    is_trained = torch.nn.functional.nll_loss(wanted, following) < 8
    limits = subprocess.check_output([options.machine_limits, str(options.threads)])
    bandwidth = float(limits.split()[1])
    llama_cpp_engine.convert(model, in_float := options.work / "F32.gguf")

    rows = []
    for ours, theirs in ((each, _FORMATS[each]) for each in options.formats):
        path, gguf = Path(options.artifacts.format(ours)), options.work / f"{theirs}.gguf"
        if gguf != in_float:
            llama_cpp_engine.quantize(in_float, gguf, theirs)
        # llama.cpp runs with and without flash attention, and the faster counts in each cell.
        llama_cpp = llama_cpp_engine.LlamaCpp, gguf, _CONTEXT, options.threads
        processes = [engines.start(engines.Tvm, path, options.threads)]
        processes += [engines.start(*llama_cpp, flash) for flash in (False, True)]
        turns: list[list[list[float]]] = [[] for _ in processes]
        for _ in range(_ROUNDS):
            for process, own in zip(processes, turns, strict=True):
                pairs = process.map(engines.tokens_a_second, [tokens] * len(_LENGTHS), _LENGTHS)
                own.append([speed for pair in pairs for speed in pair])
        medians = [list(map(statistics.median, zip(*each, strict=True))) for each in turns]
        for name, process, speeds, file in (
            (ours, processes[0], medians[0], path.with_suffix(".weights.safetensors")),
            (theirs, processes[1], list(map(max, *medians[1:])), gguf),
        ):
            size, memory = file.stat().st_size, process.submit(engines.memory).result()
            row = [name, *map(round, speeds), f"{speeds[1] * size / bandwidth:.0%}"]
            rows.append(row := [*row, round(size / 2**20), round(memory / 2**20)])
            if is_trained:
                logits = process.submit(engines.logits, tokens[:_SCORED]).result()
                got = torch.from_numpy(logits).log_softmax(1)
                rise = torch.nn.functional.nll_loss(got - wanted, following).exp() - 1
                row += [f"{rise:+.2%}", f"{(wanted.exp() * (wanted - got)).sum(1).mean():.4f}"]
        for length in _LENGTHS:
            gain = processes[0].submit(engines.gain_from_batching, tokens, length, _ROUNDS).result()
            print(f"{ours}, {length} tokens: 8 conversations decode {gain:.1f} times as fast as 1.")
        for process in processes:
            process.shutdown()
    titles = [f"{kind}, {length}" for length in _LENGTHS for kind in ("Prompt", "Decode")]
    titles += ["Bandwidth", "File, MiB", "Memory, MiB"]
    titles += ["Perplexity", "KL divergence"] if is_trained else []
    print(f"Memory bandwidth: {bandwidth / 1e9:.0f} GB/s.")
    print(tabulate.tabulate(rows, ["", *titles], "github"))


if __name__ == "__main__":
    main()
