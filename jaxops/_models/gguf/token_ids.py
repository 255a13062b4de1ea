"""The tokens that a GGUF file singles out by their ids, and those that end a reply."""

import numpy as np

from jaxops._models.config import Config
from jaxops._models.fields import Fields
from jaxops._models.gguf.container import Value

_AT = "tokenizer.ggml"
_END_KEYS = ("eos", "eot", "eom")
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_ADDED_KINDS = (2, 3, 4)
# GGUF keeps no list of end tokens, so llama.cpp knows them by their spellings.
END_SPELLINGS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<end_of_turn>",
    "</s>",
    "<EOT>",
    "<｜end▁of▁sentence｜>",
}


def named(fields: Fields, name: str) -> int | None:
    key = f"{_AT}.{name}_token_id"
    if fields.get(key) is None:
        return _SENTENCEPIECE_IDS.get(name) if fields.get(f"{_AT}.model") == "llama" else None
    index = fields.count(key, least=-1, most=2**32 - 1)
    return None if index in (-1, 2**32 - 1) else index


def ends(fields: Fields) -> tuple[int, ...]:
    tokens = fields.items(f"{_AT}.tokens", str, default=[])
    kinds = fields.items(f"{_AT}.token_type", int, default=[])
    spelled = [
        index
        for index, (text, kind) in enumerate(zip(tokens, kinds, strict=False))
        if text in END_SPELLINGS and kind in _ADDED_KINDS
    ]
    ids = [*(named(fields, key) for key in _END_KEYS), *spelled]
    return tuple(index for index in dict.fromkeys(ids) if index is not None)


def describe(ids: dict[str, int], config: Config) -> dict[str, Value]:
    # Templates write the tokenizer's own EOS, so the model's other end tokens make way for it.
    ends = dict.fromkeys([ids["eos"], *config.end_tokens] if "eos" in ids else config.end_tokens)
    ids = ids | dict(zip(_END_KEYS, ends, strict=False))
    return {
        f"{_AT}.{name}_token_id": np.uint32(index)
        for name, index in ids.items()
        if 0 <= index < config.vocab_size
    }
