"""Builds llama.cpp for this machine, converts a model for it, and runs that."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
from numpy.typing import NDArray

# The first holds llama.cpp's source. Ready-made builds leave out AVX2, and are far slower.
_PACKAGES = ["llama-cpp-python==0.3.38", "gguf==0.19.0", "diskcache==5.6.4"]


def install(folder: Path) -> None:
    """Makes the packages importable. The first time, that needs pip, CMake and a C++ compiler."""
    if not (folder / "llama_cpp").exists():
        env = {k: x for k, x in os.environ.items() if not k.startswith("PYTHON")}
        env["CMAKE_ARGS"] = "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF"
        options = ["--no-deps", "--no-binary=llama-cpp-python", f"--target={folder}"]
        subprocess.run(["pip", "install", *options, *_PACKAGES], env=env, check=True)
    sys.path.append(str(folder))


def convert(model: Any, path: Path) -> None:
    """Writes a Llama or Qwen2 model in float32. It gets token ids, and so needs no tokenizer."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, model.config.model_type)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring channels, and transformers the two halves of a head.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        writer.add_tensor(names.get_name(name, [".weight", ".bias"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source: Path, path: Path, kind: str) -> None:
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp cannot write {path}")


class LlamaCpp:
    """One sequence, with llama.cpp's defaults: a KV cache in float16, and repacked weights."""

    def __init__(self, path: Path, context: int, threads: int, flash_attention: bool) -> None:
        import llama_cpp

        self._api, options = llama_cpp, llama_cpp.llama_context_default_params()
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        options.n_ctx, options.n_threads, options.n_threads_batch = context, threads, threads
        options.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def __call__(self, tokens: Sequence[int], position: int) -> NDArray[Any]:
        """Reads the tokens from that position on, and returns the logits of the next."""
        api, ids = self._api, (ctypes.c_int32 * len(tokens))(*tokens)
        api.llama_memory_seq_rm(api.llama_get_memory(self._context), 0, position, -1)
        if api.llama_decode(self._context, api.llama_batch_get_one(ids, len(tokens))):
            raise RuntimeError("llama.cpp cannot decode")
        logits = api.llama_get_logits_ith(self._context, -1)
        return numpy.ctypeslib.as_array(logits, [self._vocabulary])
