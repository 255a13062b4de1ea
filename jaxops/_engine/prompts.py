"""Prompts, in each of the forms that users give them, to token ids."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxops._engine.settings import Settings
from jaxops._models import Model
from jaxops._text.messages import Message, normalized
from jaxops._text.tokenizer import Tokenizer

Prompt = str | Iterable[int] | Iterable[Mapping[str, Any]]
_NOT_LISTS = str, bytes, bytearray, Mapping, set, frozenset
_FEW = 50_000  # Characters or tokens that are encoded in a moment.


def listed(given: Any) -> tuple[list[Prompt], bool]:
    """The prompts, of Python's own types, and whether one was given on its own."""
    prompts = plain(given, depth=2)
    if not isinstance(prompts, list):
        is_single = True
    elif prompts:
        is_single = isinstance(prompts[0], Mapping | int | float)
    else:
        is_single = getattr(given, "ndim", None) == 1
    return [prompts] if is_single else prompts, is_single


def plain(value: Any, depth: int) -> Any:
    """Arrays, tuples and generators become lists, and arrays' scalars become numbers."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if depth and isinstance(value, Iterable) and not isinstance(value, _NOT_LISTS):
        return [item if type(item) is int else plain(item, depth - 1) for item in value]
    return value


def messages_of(prompt: Prompt) -> list[Message]:
    """Those of one of the `listed` prompts in a chat. Token ids have none."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    has_any = isinstance(prompt, list) and any(isinstance(item, Mapping) for item in prompt)
    return normalized(prompt) if has_any else []


def encode(
    model: Model, prompt: Prompt, settings: Settings, context_size: int, name: str = "prompt"
) -> list[int]:
    """The ids of one of the `listed` prompts, checked against the context and the vocabulary."""
    if isinstance(prompt, str) and not settings.chat:
        tokens = _unless_far_too_many(_tokenizer(model).iter_encode(prompt), context_size, name)
    elif messages := messages_of(prompt):
        if not settings.chat:
            raise ValueError(f"a {name} of messages needs chat=True")
        tokens = _encode_chat(_tokenizer(model), messages, settings, context_size, name)
    elif isinstance(prompt, list) and all(type(token) is int for token in prompt):
        tokens = prompt
    else:
        raise ValueError(f"a {name} must be text, messages or token ids, got {prompt!r:.80}")

    if len(tokens) > context_size:
        raise ValueError(
            f"the {name} has {len(tokens)} tokens, more than the context size of {context_size}"
        )
    vocab_size = model.config.vocab_size
    if strays := [token for token in tokens if not 0 <= token < vocab_size]:
        raise ValueError(
            f"the {name}'s token {strays[0]} is outside the vocabulary of {vocab_size}"
        )
    return tokens


def _encode_chat(
    tokenizer: Tokenizer, messages: list[Message], settings: Settings, context_size: int, name: str
) -> list[int]:
    extras = settings.shown_tools, settings.template_arguments
    for value in *extras, *(value for message in messages for value in message.values()):
        with contextlib.suppress(RecursionError):  # The tokenizer refuses that.
            if len(text := str(value)) > _FEW:  # One of gigabytes must not reach the template.
                _unless_far_too_many(tokenizer.iter_encode(text), context_size, name)
    return _unless_far_too_many(tokenizer.iter_encode_chat(messages, *extras), context_size, name)


def _unless_far_too_many(tokens: Iterator[int], context_size: int, name: str) -> list[int]:
    """Stops early, since a text of gigabytes would take many minutes to encode."""
    first = list(itertools.islice(tokens, max(2 * context_size, _FEW)))
    if next(tokens, None) is not None:
        raise ValueError(f"the {name} has far more tokens than the context size of {context_size}")
    return first


def _tokenizer(model: Model) -> Tokenizer:
    if model.tokenizer is None:
        raise ValueError("the model has no tokenizer, so a prompt must be a list of token ids")
    return model.tokenizer
