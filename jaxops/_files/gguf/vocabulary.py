"""Describes a tokenizer in GGUF's terms."""

import json
import re
import warnings
from typing import Any

import numpy as np
import tokenizers

from jaxops._files.gguf import pretokenizers, token_ids, tokenizer
from jaxops._files.gguf.container import Container, Value
from jaxops._files.gguf.token_ids import AT
from jaxops._files.gguf.tokenizer import Kind
from jaxops._text.tokenizer import Tokenizer, frame

# Text on which the rules that models use all differ.
_PROBE = (
    "It's 2023: WE'LL pay $1234567.89 (or 12,5%)...\r\n\n   camelCaseID=x_1/\n/y;\t\tcafé  naïve "
    "Ελλάδα мир 日本語のテキスト، 한국어 😀👍🏽 ½ ٣٤ !!\n    if (a <= b) {\n        return 'd';  \n"
    "नमस्ते ที่นี่"
)
_BYTE = re.compile("<0x[0-9A-F]{2}>")
# A vocabulary with these is written as "gemma4". llama.cpp's parser needs them to be printed.
_PRINTED = {'<|"|>'} | {
    form.format(x) for x in ("channel", "tool_call", "tool_response") for form in ("<|{}>", "<{}|>")
}


def describe(given: Tokenizer | None, vocab_size: int, name: str) -> dict[str, Value]:
    """With the model's `name`, by which llama.cpp sets one of a tokenizer's rules."""
    if given is None:
        return {"general.name": name, f"{AT}.model": "none"}
    definition = json.loads(given.definition)
    model = definition["model"]
    if not isinstance(model.get("vocab"), dict) or "merges" not in model:
        raise ValueError("GGUF cannot hold this tokenizer: it is not BPE")
    backend = tokenizers.Tokenizer.from_str(given.definition)
    vocabulary = backend.get_vocab()
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"]]
    tokens, kinds = _tokens(backend, vocab_size)

    keys: dict[str, Value] = {"tokens": tokens, "token_type": kinds}
    before, after = frame(given)
    keys |= {"add_bos_token": np.bool(bool(before)), "add_eos_token": np.bool(bool(after))}
    if model.get("byte_fallback"):
        kinds[[index for index, text in enumerate(tokens) if _BYTE.fullmatch(text)]] = Kind.BYTE
        first = backend.encode("a", add_special_tokens=False).tokens[:1]
        has_prefix = "".join(first).startswith(tokenizer.SPACE)
        keys |= {"add_space_prefix": np.bool(has_prefix)}
        if _PRINTED.issubset(tokens) and not has_prefix:
            kinds[[vocabulary[text] for text in _PRINTED]] = Kind.USER_DEFINED
            keys |= {"model": "gemma4", "merges": [" ".join(pair) for pair in merges]}
            keys |= {"add_bos_token": np.True_}  # As llama.cpp has it, whatever the folder says.
        else:
            keys |= {"model": "llama", "scores": _scores(tokens, merges)}
    else:
        keys |= {
            "model": "gpt2",
            "pre": _rule(backend, bool(model.get("ignore_merges"))),
            "merges": [" ".join(pair) for pair in merges],
            "normalizer.nfc": np.bool(isinstance(backend.normalizer, tokenizers.normalizers.NFC)),
        }

    named = {
        tokenizer.NAMED_KEYS[name]: vocabulary[text]
        for name, text in given.named_tokens
        if name in tokenizer.NAMED_KEYS and text in vocabulary
    }
    named |= {"bos": before[0]} if before else {}
    metadata = token_ids.describe(named, vocab_size) | {"general.name": _name(given, name)}
    metadata |= {f"{AT}.{key}": value for key, value in keys.items()}
    if given.template is not None:
        metadata["tokenizer.chat_template"] = given.template
    copy = tokenizer.read(Container(metadata, {}).fields("the tokenizer"))
    assert copy
    bos = frame(copy)[0] if keys["add_bos_token"] and not before else []
    if copy.encode(_PROBE) != bos + given.encode(_PROBE):
        raise ValueError("GGUF cannot hold this tokenizer: it would give other tokens")
    _warn_of_lost_spacing(given, copy, vocab_size)
    return metadata


def _name(given: Tokenizer, name: str) -> str:
    """One that makes the markers swallow the spaces after them, if and only if they do."""
    added = {token.content: token.rstrip for token in given.added_tokens.values()}
    # llama.cpp fails without these.
    strips = added.keys() >= {"</s>", *tokenizer.NEVER_STRIP} and all(
        rstrip != (text in tokenizer.NEVER_STRIP) for text, rstrip in added.items()
    )
    if not strips:
        return tokenizer.STRIPPING_NAME.sub(r"\1 \2", name)
    return name if tokenizer.STRIPPING_NAME.search(name) else f"{name} (Phi-3 tokenizer)"


def _warn_of_lost_spacing(given: Tokenizer, copy: Tokenizer, count: int) -> None:
    for index, token in given.added_tokens.items():
        trial = f"a{token.content}a {token.content} a"
        new, old = (x.encode(trial, add_special_tokens=False) for x in (copy, given))
        if index < count and new != old and token.content.strip(tokenizer.SPACE):
            warnings.warn(
                f"GGUF cannot say how this tokenizer treats the spaces beside "
                f"{token.content!r:.80}, so the file gives other tokens there, as in llama.cpp",
                stacklevel=1,
            )
            return


def _tokens(backend: Any, count: int) -> tuple[list[str], np.ndarray]:
    """One for each row of the embedding table."""
    tokens, kinds = [f"[PAD{i}]" for i in range(count)], np.full(count, Kind.UNUSED, np.int32)
    for text, index in backend.get_vocab(with_added_tokens=False).items():
        if index >= count:
            raise ValueError(f"the tokenizer has the id {index}, but the model has {count} tokens")
        tokens[index], kinds[index] = text, Kind.NORMAL
    for index, token in backend.get_added_tokens_decoder().items():
        # A user-defined token is printed as it is spelled, so a piece with a space stays normal.
        has_space = backend.model.byte_fallback and tokenizer.SPACE in token.content
        if index < count and (token.special or not has_space or kinds[index] != Kind.NORMAL):
            tokens[index] = token.content
            kinds[index] = Kind.CONTROL if token.special else Kind.USER_DEFINED
    return tokens, kinds


def _scores(tokens: list[str], merges: list[list[str]]) -> np.ndarray:
    """The earlier the first merge that makes a token, the higher its score."""
    ranks = {text: rank for rank, text in enumerate(dict.fromkeys(map("".join, merges)))}
    return np.array([-ranks.get(text, len(ranks)) for text in tokens], np.float32)


def _rule(backend: Any, whole_pieces: bool) -> str:
    """The name of the rule that cuts text as this tokenizer does, however that is spelled."""

    def pieces(pre_tokenizer: Any) -> list[str]:
        return [text for text, _ in pre_tokenizer.pre_tokenize_str(_PROBE)] if pre_tokenizer else []

    def backend_for(rule: pretokenizers.Rule) -> Any:
        model = {"type": "BPE", "vocab": {}, "merges": []}
        definition = {"model": model, "pre_tokenizer": pretokenizers.pre_tokenizer(rule)}
        return tokenizers.Tokenizer.from_str(json.dumps(definition))

    alike = [
        name
        for name, rule in pretokenizers.RULES.items()
        if pieces(backend_for(rule).pre_tokenizer) == pieces(backend.pre_tokenizer)
    ]
    if not alike:
        raise ValueError("GGUF cannot hold this tokenizer: its pre-tokenizer has no known name")
    return min(alike, key=lambda name: pretokenizers.RULES[name].whole_pieces != whole_pieces)
