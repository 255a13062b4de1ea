"""Builds a tokenizer from the vocabulary in a GGUF file."""

import enum
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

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

# Phi-3's markers swallow the spaces after them, which GGUF says only by the model's name.
STRIPPING_NAME = re.compile("(phi)-?(3)", re.IGNORECASE)
NEVER_STRIP = {"<unk>", "<s>", "<|endoftext|>"}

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


class _Vocabulary(NamedTuple):
    tokens: list[str]
    ids: dict[str, int]  # Of those in use.
    added: list[tuple[int, str, int]]  # The id, spelling and kind of those that are found uncut.

    def unmerged(self) -> set[str]:
        """No merge makes an added token, or a message could spell one. Spaces are no marker."""
        return {x for _, x, kind in self.added if kind != Kind.USER_DEFINED or SPACE not in x}


def read(fields: Fields) -> Tokenizer | None:
    model = fields.text(f"{AT}.model", "none")
    if model in ("none", "no_vocab"):
        return None
    readers = {"gpt2": _byte_level, "llama": _by_scores, "gemma4": _by_merges}
    if model not in readers:
        raise ValueError(
            f"the tokenizer model {model!r:.80} is not supported; these are: {', '.join(readers)}"
        )
    if model == "gemma4":  # Early files say otherwise, and llama.cpp overrules them.
        fields = Fields(fields.values | {f"{AT}.add_bos_token": True}, fields.origin)
    vocabulary = _vocabulary(fields)
    tokens = vocabulary.tokens
    ids = {name: token_ids.named(fields, key) for name, key in NAMED_KEYS.items()}
    named = {name: (tokens[i], i) for name, i in ids.items() if i is not None and i < len(tokens)}

    parts, adds_bos = readers[model](fields, vocabulary)
    definition = parts | {
        "added_tokens": _added_tokens(fields, vocabulary),
        "post_processor": _post_processor(fields, named, adds_bos),
    }
    template = fields.text("tokenizer.chat_template", "") or None
    return Tokenizer(
        json.dumps(definition, ensure_ascii=False),
        template,
        tuple(sorted((name, text) for name, (text, _) in named.items())),
        follows_llama_cpp=True,
    )


def _vocabulary(fields: Fields) -> _Vocabulary:
    tokens = fields.items(f"{AT}.tokens", str, default=[])
    kinds = fields.items(f"{AT}.token_type", int, default=[1] * len(tokens))
    if len(tokens) > _MAX_TOKENS:
        raise ValueError(f"{fields.origin} has {len(tokens)} tokens; the limit is {_MAX_TOKENS}")
    if len(kinds) != len(tokens):
        fields.refuse(f"{AT}.token_type", f"a list of {len(tokens)} types")
    kinds = list(kinds)
    fill_in = (index for index, text in enumerate(tokens) if text in _FILL_IN_SPELLINGS)
    for index in *end_tokens.spelled(enumerate(tokens)), *fill_in:
        kinds[index] = Kind.CONTROL
    unused = Kind.UNUSED.value
    ids = {text: i for i, text in enumerate(tokens) if text and kinds[i] != unused}
    added = [(i, tokens[i], kind) for i, kind in enumerate(kinds) if kind in _ADDED and tokens[i]]
    return _Vocabulary(tokens, ids, added)


def _added_tokens(fields: Fields, vocabulary: _Vocabulary) -> list[dict[str, Any]]:
    if sum(len(text) for _, text, _ in vocabulary.added) > MAX_ADDED_CHARACTERS:
        raise ValueError(
            f"{fields.origin} has special tokens of over {MAX_ADDED_CHARACTERS} characters in all"
        )
    literal = dict.fromkeys(["single_word", "lstrip", "normalized"], False)
    strips = bool(STRIPPING_NAME.search(str(fields.get("general.name"))))
    return [
        {"id": index, "content": text, "special": kind != Kind.USER_DEFINED, **literal}
        | {"rstrip": strips and text not in NEVER_STRIP}
        for index, text, kind in vocabulary.added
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


def _byte_level(fields: Fields, vocabulary: _Vocabulary) -> tuple[dict[str, Any], bool]:
    name = fields.text(f"{AT}.pre")
    if name not in pretokenizers.RULES:
        raise ValueError(
            f"the pre-tokenizer {name!r:.80} is not supported; "
            f"these are: {', '.join(pretokenizers.RULES)}"
        )
    rule = pretokenizers.RULES[name]
    model = {"type": "BPE", "vocab": vocabulary.ids, "merges": _listed_merges(fields, vocabulary)}
    return {
        "normalizer": {"type": "NFC"} if fields.flag(f"{AT}.normalizer.nfc") else None,
        "pre_tokenizer": pretokenizers.pre_tokenizer(rule),
        "model": model | {"ignore_merges": rule.whole_pieces},
        "decoder": pretokenizers.BYTE_LEVEL,
    }, rule.adds_bos


def _by_scores(fields: Fields, vocabulary: _Vocabulary) -> tuple[dict[str, Any], bool]:
    merges = _scored_merges(fields, vocabulary)
    has_prefix = fields.flag(f"{AT}.add_space_prefix", True)
    return _sentencepiece(fields, vocabulary, merges, has_prefix), True


def _by_merges(fields: Fields, vocabulary: _Vocabulary) -> tuple[dict[str, Any], bool]:
    """SentencePiece's pieces, with a list of merges that stay within a line."""
    parts = _sentencepiece(fields, vocabulary, _listed_merges(fields, vocabulary), has_prefix=False)
    return parts | {"pre_tokenizer": pretokenizers.split(r"\n+")}, True


def _sentencepiece(
    fields: Fields, vocabulary: _Vocabulary, merges: list[str], has_prefix: bool
) -> dict[str, Any]:
    def replace(old: str, new: str) -> dict[str, Any]:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    normalizers = [replace(" ", SPACE)]
    decoders = [replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if has_prefix:
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = token_ids.named(fields, "unknown")
    model = {
        "type": "BPE",
        "vocab": vocabulary.ids,
        "merges": merges,
        "byte_fallback": True,
        "unk_token": next((x for x, index in vocabulary.ids.items() if index == unknown), None),
    }
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": model,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _scored_merges(fields: Fields, vocabulary: _Vocabulary) -> list[str]:
    """SentencePiece joins the neighbours that make the best token, the leftmost among equals."""
    count, ids = len(vocabulary.tokens), vocabulary.ids
    scores = fields.items(f"{AT}.scores", float, int, default=[0] * count)
    if len(scores) != count:
        fields.refuse(f"{AT}.scores", f"a list of {count} numbers")
    if sum(map(len, ids)) > _MAX_PIECE_CUTS:
        raise ValueError(f"{fields.origin} has pieces of over {_MAX_PIECE_CUTS} characters in all")
    unmerged = vocabulary.unmerged()
    each = (
        (f"{left} {right}", cut, index)
        for text, index in ids.items()
        if len(text) <= _MAX_PIECE_LENGTH and " " not in text and text not in unmerged
        for cut in range(1, len(text))
        if (left := text[:cut]) in ids and (right := text[cut:]) in ids
    )
    found = _within_limit(fields, each)
    cuts, made = (np.array([row[column] for row in found], int) for column in (1, 2))
    # In a run of spaces, whose tokens all tie, the leftmost piece is the longest so far.
    order = np.lexsort((-cuts, -np.array(scores, float)[made]))
    return [found[place][0] for place in order.tolist()]


def _listed_merges(fields: Fields, vocabulary: _Vocabulary) -> list[str]:
    """Those that join two tokens into a third. llama.cpp passes over the others."""
    ids, unmerged = vocabulary.ids, vocabulary.unmerged()

    def is_usable(merge: str) -> bool:
        left, _, right = merge.partition(" ")
        known = left in ids and right in ids and (made := left + right) in ids
        return known and " " not in right and made not in unmerged

    return _within_limit(fields, filter(is_usable, fields.items(f"{AT}.merges", str)))


def _within_limit(fields: Fields, merges: Iterable[Any]) -> list[Any]:
    kept = list(itertools.islice(merges, _MAX_MERGES + 1))
    if len(kept) > _MAX_MERGES:
        raise ValueError(f"{fields.origin} has over {_MAX_MERGES} merges")
    return kept
