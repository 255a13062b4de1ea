"""Builds a tokenizer from the vocabulary in a GGUF file."""

import enum
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxops._files.fields import Fields
from jaxops._files.gguf import pretokenizers, token_ids
from jaxops._files.gguf.token_ids import AT
from jaxops._text import end_tokens
from jaxops._text.tokenizer import MAX_ADDED_CHARACTERS, Tokenizer

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's.
# What templates call the tokens that have these keys.
NAMED_KEYS = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "pad_token": "padding",
}

_MAX_TOKENS = 1 << 19
_MAX_PIECE_CUTS = 1 << 21
_MAX_MERGES = 1 << 19
_MAX_PIECE_LENGTH = 128
# llama.cpp makes control tokens of these markers for filling in code, whatever a file calls them.
_FILL_IN_SPELLINGS = {
    *(
        form.format(part)
        for form in ("<|fim_{}|>", "<fim_{}>", "<fim-{}>")
        for part in ("prefix", "suffix", "middle")
    ),
    *(f"<｜fim{SPACE}{part}｜>" for part in ("begin", "hole", "end")),
    *(f"{space}<{part}>" for space in ("", SPACE) for part in ("PRE", "SUF", "MID")),
}


class Kind(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_ADDED = {Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED}


def read(fields: Fields) -> Tokenizer | None:
    model = fields.text(f"{AT}.model", "none")
    if model in ("none", "no_vocab"):
        return None
    if model not in ("gpt2", "llama"):
        raise ValueError(
            f"the tokenizer model {model!r:.80} is not supported; these are: gpt2, llama"
        )
    tokens, kinds = _tokens(fields)
    unused = Kind.UNUSED.value
    vocabulary = {text: i for i, text in enumerate(tokens) if text and kinds[i] != unused}
    ids = {name: token_ids.named(fields, key) for name, key in NAMED_KEYS.items()}
    named = {name: (tokens[i], i) for name, i in ids.items() if i is not None and i < len(tokens)}

    parts, adds_bos = (_byte_level if model == "gpt2" else _sentencepiece)(fields, vocabulary)
    definition = parts | {
        "added_tokens": _added_tokens(fields),
        "post_processor": _post_processor(fields, named, adds_bos),
    }
    template = fields.text("tokenizer.chat_template", "") or None
    return Tokenizer(
        json.dumps(definition, ensure_ascii=False),
        template,
        tuple(sorted((name, text) for name, (text, _) in named.items())),
        follows_llama_cpp=True,
    )


def _tokens(fields: Fields) -> tuple[list[str], list[int]]:
    tokens = fields.items(f"{AT}.tokens", str, default=[])
    kinds = fields.items(f"{AT}.token_type", int, default=[1] * len(tokens))
    if len(tokens) > _MAX_TOKENS:
        raise ValueError(f"{fields.origin} has {len(tokens)} tokens; the limit is {_MAX_TOKENS}")
    if len(kinds) != len(tokens):
        fields.refuse(f"{AT}.token_type", f"a list of {len(tokens)} types")
    control = end_tokens.SPELLINGS | _FILL_IN_SPELLINGS
    pairs = zip(tokens, kinds, strict=True)
    return tokens, [Kind.CONTROL if text in control else kind for text, kind in pairs]


def _added(fields: Fields) -> list[tuple[int, str, int]]:
    """The id, spelling and kind of each token that is looked for before the text is cut."""
    rows = zip(itertools.count(), *_tokens(fields))
    return [(index, text, kind) for index, text, kind in rows if kind in _ADDED and text]


def _added_tokens(fields: Fields) -> list[dict[str, Any]]:
    added = _added(fields)
    if sum(len(text) for _, text, _ in added) > MAX_ADDED_CHARACTERS:
        raise ValueError(
            f"{fields.origin} has special tokens of over {MAX_ADDED_CHARACTERS} characters in all"
        )
    literal = dict.fromkeys(["single_word", "lstrip", "normalized"], False)
    # Phi-3's markers swallow the spaces after them, which GGUF says only by the model's name.
    is_phi3 = bool(re.search("phi-?3", str(fields.get("general.name")), re.IGNORECASE))
    return [
        {"id": index, "content": text, "special": kind != Kind.USER_DEFINED, **literal}
        | {"rstrip": is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>")}
        for index, text, kind in added
    ]


def _post_processor(
    fields: Fields, named: Mapping[str, tuple[str, int]], adds_bos: bool
) -> dict[str, Any]:
    def wanted(name: str, default: bool) -> list[dict[str, Any]]:
        if not fields.flag(f"{AT}.add_{name}", default):
            return []
        if name not in named:
            fields.refuse(f"{AT}.{name}_id", "the id of a token")
        return [{"SpecialToken": {"id": name, "type_id": 0}}]

    text = {"Sequence": {"id": "A", "type_id": 0}}
    pieces = [*wanted("bos_token", adds_bos), text, *wanted("eos_token", False)]
    special = {
        name: {"id": name, "ids": [index], "tokens": [spelling]}
        for name, (spelling, index) in named.items()
    }
    return {
        "type": "TemplateProcessing",
        "single": pieces,
        "pair": pieces,
        "special_tokens": special,
    }


def _byte_level(fields: Fields, vocabulary: dict[str, int]) -> tuple[dict[str, Any], bool]:
    name = fields.text(f"{AT}.pre")
    if name not in pretokenizers.RULES:
        raise ValueError(
            f"the pre-tokenizer {name!r:.80} is not supported; "
            f"these are: {', '.join(pretokenizers.RULES)}"
        )
    rule = pretokenizers.RULES[name]
    merges = _usable(fields, fields.items(f"{AT}.merges", str), vocabulary)
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
    return {
        "normalizer": {"type": "NFC"} if fields.flag(f"{AT}.normalizer.nfc") else None,
        "pre_tokenizer": pretokenizers.pre_tokenizer(rule),
        "model": model | {"ignore_merges": rule.whole_pieces},
        "decoder": pretokenizers.BYTE_LEVEL,
    }, rule.adds_bos


def _sentencepiece(fields: Fields, vocabulary: dict[str, int]) -> tuple[dict[str, Any], bool]:
    tokens = fields.items(f"{AT}.tokens", str)
    scores = fields.items(f"{AT}.scores", float, int, default=[0] * len(tokens))
    if len(scores) != len(tokens):
        fields.refuse(f"{AT}.scores", f"a list of {len(tokens)} numbers")
    if sum(map(len, vocabulary)) > _MAX_PIECE_CUTS:
        raise ValueError(f"{fields.origin} has pieces of over {_MAX_PIECE_CUTS} characters in all")

    def replace(old: str, new: str) -> dict[str, Any]:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    normalizers = [replace(" ", SPACE)]
    decoders = [replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if fields.flag(f"{AT}.add_space_prefix", True):
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = token_ids.named(fields, "unknown")
    model = {
        "type": "BPE",
        "vocab": vocabulary,
        "merges": _merges_by_score(fields, vocabulary, scores),
        "byte_fallback": True,
        "unk_token": next((text for text, index in vocabulary.items() if index == unknown), None),
    }
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": model,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }, True


def _merges_by_score(
    fields: Fields, vocabulary: Mapping[str, int], scores: Sequence[float]
) -> list[str]:
    """SentencePiece joins the neighbours that make the best token, the leftmost among equals."""
    # No merge makes a control token, or a message could spell one.
    control = {text for _, text, kind in _added(fields) if kind != Kind.USER_DEFINED}
    cuts = (
        f"{text[:cut]} {text[cut:]}"
        for text in vocabulary
        if len(text) <= _MAX_PIECE_LENGTH and text not in control
        for cut in range(1, len(text))
    )

    def rank(merge: str) -> tuple[float, int]:
        # In a run of spaces, whose tokens all tie, the leftmost piece is the longest so far.
        return -scores[vocabulary[merge.replace(" ", "")]], -merge.index(" ")

    return sorted(_usable(fields, cuts, vocabulary), key=rank)


def _usable(fields: Fields, merges: Iterable[str], vocabulary: Mapping[str, int]) -> list[str]:
    """Those that join two tokens into a third. llama.cpp passes over the others."""

    def is_usable(merge: str) -> bool:
        left, _, right = merge.partition(" ")
        known = left in vocabulary and right in vocabulary and left + right in vocabulary
        return known and " " not in right

    usable = list(itertools.islice(filter(is_usable, merges), _MAX_MERGES + 1))
    if len(usable) > _MAX_MERGES:
        raise ValueError(f"{fields.origin} has over {_MAX_MERGES} merges")
    return usable
