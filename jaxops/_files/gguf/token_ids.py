"""The tokens that a GGUF file singles out by their ids: named ones, ends and suppressed ones."""

import warnings
from collections.abc import Sequence

import numpy as np

from jaxops._files.fields import Fields
from jaxops._files.gguf.container import Value
from jaxops._text import end_tokens

AT = "tokenizer.ggml"
_END_NAMES = ("eos", "eot", "eom", *end_tokens.INFILL_ENDS)
_ALL_ENDS = f"{AT}.eos_token_ids"  # Ollama's key, which llama.cpp does not read.
_SUPPRESSED = f"{AT}.suppress_tokens"
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


def named(fields: Fields, name: str) -> int | None:
    if fields.get(_key(name)) is None:
        return _SENTENCEPIECE_IDS.get(name) if fields.get(f"{AT}.model") == "llama" else None
    index = fields.count(_key(name), least=-1, most=2**32 - 1)
    return None if index in (-1, 2**32 - 1) else index


def ends(fields: Fields) -> tuple[int, ...]:
    tokens = fields.items(f"{AT}.tokens", str, default=[])
    spelled = end_tokens.spelled(enumerate(tokens))
    ids = [
        *fields.items(_ALL_ENDS, int, default=[]),
        *(named(fields, name) for name in _END_NAMES),
        *spelled,
    ]
    # Some files give it as EOT, though it only ends one part of a reply.
    within = {tokens.index("<|end|>")}.difference(spelled) if "<|end|>" in tokens else ()
    return tuple(index for index in dict.fromkeys(ids) if index is not None and index not in within)


def suppressed(fields: Fields) -> tuple[int, ...]:
    return tuple(fields.items(_SUPPRESSED, int, default=[]))


def describe(ids: dict[str, int], vocab_size: int) -> dict[str, Value]:
    """The keys of named tokens."""
    return {_key(name): np.uint32(x) for name, x in ids.items() if 0 <= x < vocab_size}


def describe_rules(
    ends: Sequence[int], banned: Sequence[int], vocab_size: int, vocabulary: Fields
) -> dict[str, Value]:
    """The keys of end tokens and suppressed ones, to go with a `vocabulary` that is described."""
    ends, banned = ([index for index in ids if 0 <= index < vocab_size] for ids in (ends, banned))
    lists = {_ALL_ENDS: ends, _SUPPRESSED: banned}
    keys: dict[str, Value] = {key: np.array(x, np.int32) for key, x in lists.items() if x}
    return keys | describe(_named_ends(ends, vocabulary) if ends else {}, vocab_size)


def _named_ends(ends: Sequence[int], vocabulary: Fields) -> dict[str, int]:
    """llama.cpp reads no list, so an end that it cannot tell by its spelling needs a name."""
    tokens = vocabulary.items(f"{AT}.tokens", str, default=[])
    known = end_tokens.spelled(enumerate(tokens))
    # Templates write the tokenizer's own EOS, so that keeps its name.
    eos = vocabulary.get(_key("eos"), ends[0])
    unknown = [index for index in ends if index != eos and index not in known]
    spare = [name for name, texts in end_tokens.INFILL_ENDS.items() if texts.isdisjoint(tokens)]
    names = ["eot", "eom", *spare]
    if lost := unknown[len(names) :]:
        warnings.warn(
            f"llama.cpp has no place for {len(lost)} of the end tokens, such as {lost[0]}, "
            "and will not stop there as jaxops does",
            stacklevel=1,
        )
    # Older releases know fewer spellings, so those of turns are named too if there is room.
    turns = [index for index in known if index != eos and tokens[index] in end_tokens.TURN_ENDS]
    chosen = (unknown + turns)[: max(len(unknown), 2)]
    return {"eos": eos} | dict(zip(names, chosen, strict=False))


def _key(name: str) -> str:
    return f"{AT}.{name}_token_id"
