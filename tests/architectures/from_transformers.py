"""Architectures of transformers, each with one or two small layers."""

import functools

import torch
import transformers
from architecture import BATCH, TEXT, add

# A config takes those of these that it has.
_SMALL = {
    **dict.fromkeys(
        ["hidden_size", "d_model", "n_embd", "dim", "emb_dim", "embedding_size", "embed_dim"], 32
    ),
    **dict.fromkeys(
        ["intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "n_inner", "d_inner"], 48
    ),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"], 48),
    **dict.fromkeys(["shared_expert_intermediate_size", "ffn_hidden_size"], 48),
    **dict.fromkeys(
        ["num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_decoder_layers"], 1
    ),
    **dict.fromkeys(["encoder_layers", "decoder_layers"], 1),
    **dict.fromkeys(
        ["num_attention_heads", "n_head", "n_heads", "num_heads", "num_key_value_heads"], 2
    ),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **{"head_dim": 16, "d_kv": 16, "num_experts_per_tok": 2, "vocab_size": 99, "use_cache": False},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1},
}


def _config(model_type, **settings):
    config = transformers.CONFIG_MAPPING[model_type]
    defaults = config().to_dict()
    return config(**{key: x for key, x in _SMALL.items() if key in defaults} | settings)


def _make(head, model_type, settings):
    settings = {key: x() if callable(x) else x for key, x in settings.items()}
    return getattr(transformers, f"AutoModel{head}").from_config(_config(model_type, **settings))


def _family(family, head, inputs, dims, names, **special):
    for name, settings in (dict.fromkeys(names.split(), {}) | special).items():  # noqa: RUF024
        name = name.replace("__", "-")
        add(
            name,
            family,
            "transformers",
            functools.partial(_make, head, name, settings),
            inputs,
            dims,
        )


def _tokens(batch, seq):
    return {"input_ids": torch.randint(3, 99, (batch, seq))}


def _padded_tokens(batch, seq):
    mask = torch.arange(seq) <= torch.randint(seq, (batch, 1))
    return _tokens(batch, seq) | {"attention_mask": mask.long()}


def _token_pairs(batch, seq, target):
    return _padded_tokens(batch, seq) | {"decoder_input_ids": torch.randint(3, 99, (batch, target))}


def _images(batch, side=32):
    return {"pixel_values": torch.randn(batch, 3, side, side)}


_family(
    "text",
    "",
    _padded_tokens,
    TEXT,
    "bert roberta distilbert albert electra deberta-v2 mpnet xlm-roberta modernbert roformer"
    " convbert nomic_bert",
    mobilebert={"intra_bottleneck_size": 16, "true_hidden_size": 16, "num_feedforward_networks": 1},
)
_family("text", "", _tokens, TEXT, "fnet")
_family(
    "text",
    "ForCausalLM",
    _padded_tokens,
    TEXT,
    "gpt2 llama qwen2 qwen3 gemma gemma2 phi phi3 gpt_neox opt bloom falcon olmo2 starcoder2"
    " cohere stablelm mpt",
    mistral={"sliding_window": 8},
    gptj={"rotary_dim": 8},
    gemma3_text={"sliding_window": 8},
)
_family(
    "text",
    "ForSeq2SeqLM",
    _token_pairs,
    TEXT | {"target": (1, 5, 16)},
    "t5 bart marian pegasus m2m_100",
)
_LATENT = {
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "head_dim": 8,
}
_family(
    "mixture of experts",
    "ForCausalLM",
    _padded_tokens,
    TEXT,
    "mixtral qwen2_moe qwen3_moe olmoe granitemoe phimoe gpt_oss",
    deepseek_v3=_LATENT
    | {"v_head_dim": 8, "first_k_dense_replace": 0, "n_group": 2, "topk_group": 1},
    llama4_text={"intermediate_size_mlp": 48},
)
_family(
    "state space",
    "ForCausalLM",
    _tokens,
    TEXT,
    "mamba falcon_mamba",
    mamba2={"num_heads": 4, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    rwkv={"num_hidden_layers": 2, "attention_hidden_size": 32},
    jamba={"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1}
    | {"use_mamba_kernels": False},
    lfm2={"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
)
_PATCHES = {"image_size": 32, "patch_size": 8}
_STAGES = {"depths": [1, 1], "hidden_sizes": [8, 16]}
_family(
    "vision",
    "",
    _images,
    BATCH,
    "",
    **dict.fromkeys(
        ["vit", "deit", "beit", "dinov2", "clip_vision_model", "siglip_vision_model"], _PATCHES
    ),
    swin={
        "image_size": 32,
        "depths": [2, 1],
        "num_heads": [1, 2],
        "window_size": 4,
        "embed_dim": 8,
    },
)
_SIDES = BATCH | {"side": (32, 48, 96)}
_family(
    "vision",
    "",
    _images,
    _SIDES,
    "",
    convnextv2=_STAGES | {"num_stages": 2},
    regnet=_STAGES | {"groups_width": 8},
)
_RESNET = functools.partial(
    transformers.ResNetConfig, embedding_size=8, layer_type="basic", **_STAGES
)
_family(
    "detection",
    "ForObjectDetection",
    _images,
    BATCH,
    "",
    detr={"backbone_config": _RESNET, "num_queries": 5},
    conditional_detr={"backbone_config": _RESNET, "num_queries": 5},
    deformable_detr={
        "backbone_config": _RESNET,
        "num_queries": 5,
        "num_feature_levels": 2,
        "decoder_layers": 2,
    },
    yolos={"image_size": [32, 32], "patch_size": 8, "num_detection_tokens": 5},
)
_family(
    "segmentation",
    "ForSemanticSegmentation",
    _images,
    _SIDES,
    "",
    segformer=_STAGES
    | {
        "num_encoder_blocks": 2,
        "num_attention_heads": [1, 2],
        "sr_ratios": [2, 1],
        "decoder_hidden_size": 8,
    },
    upernet={
        "backbone_config": functools.partial(_RESNET, out_indices=[1, 2]),
        "use_auxiliary_head": False,
    },
)
_family(
    "vision",
    "",
    lambda batch, seq: _padded_tokens(batch, seq) | _images(batch),
    TEXT,
    "",
    clip={
        "text_config": lambda: _config("clip_text_model").to_dict(),
        "vision_config": lambda: _config("clip_vision_model", **_PATCHES).to_dict(),
    },
)
_WAVES = {
    "conv_dim": [8, 8],
    "conv_stride": [5, 2],
    "conv_kernel": [10, 3],
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 2,
}
_family(
    "speech",
    "ForCTC",
    lambda batch, samples: {"input_values": torch.randn(batch, samples)},
    BATCH | {"samples": (100, 200, 800)},
    "",
    **dict.fromkeys(["wav2vec2", "hubert", "wavlm", "wav2vec2__conformer", "sew"], _WAVES),
)
_family(
    "speech",
    "ForSpeechSeq2Seq",
    lambda batch, seq: {
        "input_features": torch.randn(batch, 8, 40),
        "decoder_input_ids": _tokens(batch, seq)["input_ids"],
    },
    TEXT,
    "",
    whisper={"num_mel_bins": 8, "max_source_positions": 20},
)
_family(
    "speech",
    "ForAudioClassification",
    lambda batch: {"input_values": torch.randn(batch, 36, 26)},
    BATCH,
    "",
    audio__spectrogram__transformer={"max_length": 36, "num_mel_bins": 26},
)
