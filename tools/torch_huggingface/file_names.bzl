"""The names of the configs and tokenizer files that transformers reads. Python runs this file too."""

_PREFIXES = ("chat_template.", "tokenizer", "vocab")
_SUFFIXES = (".model", ".spm", ".tiktoken", "config.json", "vocab.json")
_NAMES = [
    "added_tokens.json",
    "bpe.codes",
    "config_sentence_transformers.json",
    "merges.txt",
    "modules.json",
    "normalizer.json",
    "special_tokens_map.json",
]

def is_config_or_tokenizer(name):
    """Returns whether a file in the root of a repository is needed, other than the weights."""
    is_named = name in _NAMES or name.startswith(_PREFIXES) or name.endswith(_SUFFIXES)
    return is_named and "/" not in name and not name.endswith(".py")
