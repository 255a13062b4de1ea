"""Reads which tokens end a reply and which are banned, from `generation_config.json`.

How the others are sampled is the caller's choice, so `temperature` and its kin are not read.
"""

import warnings
from pathlib import Path
from typing import Any

from jaxops._files.fields import Fields
from jaxops._text import end_tokens
from jaxops._text.tokenizer import Tokenizer

# Other ways to ban or force tokens, with the values that do neither.
_NOT_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "begin_suppress_tokens": ([],),
    "sequence_bias": ([], {}),
    "force_words_ids": ([],),
    "forced_decoder_ids": ([],),
    "forced_bos_token_id": (),
}
# Like `repetition_penalty` they are an author's taste, but no setting can stand in for them.
_PREFERENCES: dict[str, tuple[object, ...]] = {
    "forced_eos_token_id": (),
    "no_repeat_ngram_size": (0,),
    "min_length": (-1, 0, 1),
    "min_new_tokens": (0,),
    "exponential_decay_length_penalty": (),
    "watermarking_config": (),
}


def listed_tokens(folder: Path, config: Fields) -> dict[str, Any]:
    """The fields of a `Config` that the files give as ids."""
    fields = _settings(folder)
    for key, harmless in _NOT_IMPLEMENTED.items():
        fields.expect(key, *harmless)
    if asked := [key for key, idle in _PREFERENCES.items() if fields.get(key) not in (None, *idle)]:
        warnings.warn(
            f"{fields.origin} suggests {', '.join(asked)}, which generation does not apply",
            stacklevel=1,
        )
    ends = _eos_ids(config if fields.get("eos_token_id") is None else fields)
    words = fields.items("bad_words_ids", list, default=[])
    if any(list(map(type, word)) != [int] for word in words):
        fields.refuse("bad_words_ids", "words of one token each")
    banned = fields.items("suppress_tokens", int, default=[])
    banned = banned + [token for [token] in words if token not in ends]  # As in transformers.
    return {"end_tokens": ends, "suppressed_tokens": tuple(dict.fromkeys(banned))}


def spelled_ends(folder: Path, tokenizer: Tokenizer) -> list[int]:
    """The end tokens that only the tokenizer shows, where vLLM or llama.cpp stops."""
    fields, special = _settings(folder), tokenizer.special_tokens
    stops = fields.get("stop_strings", [])
    stops = [stops] if isinstance(stops, str) else fields.items("stop_strings", str, default=[])
    if not special.keys() >= set(stops):
        fields.refuse("stop_strings", "special tokens")
    named = dict(tokenizer.named_tokens)
    texts = {*stops, *(named.get(f"{name}_token") for name in ("eos", "eot", "eom"))}
    # In config.json the id is often left over from a model with another vocabulary.
    older = _eos_ids(Fields.read(folder / "config.json"))
    return [
        *sorted(index for index, text in tokenizer.spellings.items() if text in texts),
        *sorted(set(older).intersection(special.values())),
        *end_tokens.spelled(tokenizer.spellings.items()),
    ]


def _settings(folder: Path) -> Fields:
    """Older models have them in `config.json`."""
    path = folder / "generation_config.json"
    return Fields.read(path if path.exists() else folder / "config.json")


def _eos_ids(fields: Fields) -> tuple[int, ...]:
    value = fields.get("eos_token_id", [])
    tokens = value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in tokens):
        fields.refuse("eos_token_id", "an id or a list of ids")
    return tuple(tokens)
