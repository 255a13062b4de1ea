"""Prompts, in each of the forms that users give them, to token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxops._models import Model, Tokenizer

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | np.ndarray | jax.Array
_QUICK_CHARACTERS = 100_000


def is_single(prompts: Any) -> bool:
    """Whether this is one prompt, and not a list of them."""
    if isinstance(prompts, np.ndarray | jax.Array):
        return prompts.ndim < 2
    if isinstance(prompts, str) or not isinstance(prompts, Sequence):
        return True
    return bool(prompts) and (isinstance(prompts[0], Mapping) or _is_id(prompts[0]))


def encode(
    model: Model, prompt: Prompt, *, chat: bool, context_size: int, name: str = "prompt"
) -> list[int]:
    """Its ids, which fit the context and the vocabulary. Errors call it `name`."""
    if isinstance(prompt, str) and _is_far_too_long(_tokenizer(model), prompt, context_size):
        raise ValueError(f"the {name} has far more tokens than the context size of {context_size}")
    if isinstance(prompt, str) and chat:
        tokens = _tokenizer(model).encode_chat([{"role": "user", "content": prompt}])
    elif isinstance(prompt, str):
        tokens = _tokenizer(model).encode(prompt)
    elif isinstance(prompt, Sequence) and any(isinstance(item, Mapping) for item in prompt):
        if not chat:
            raise ValueError(f"a {name} of messages needs chat=True")
        tokens = _tokenizer(model).encode_chat([_message(item) for item in prompt])
    else:
        tokens = _ids(prompt, name)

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


def _is_far_too_long(tokenizer: Tokenizer, text: str, context_size: int) -> bool:
    """Tries growing beginnings, since a text of gigabytes would take many minutes to encode."""
    size = max(8 * context_size, _QUICK_CHARACTERS)
    while size < len(text):
        if len(tokenizer.encode(text[:size])) > 2 * context_size:
            return True
        size *= 2
    return False


def _tokenizer(model: Model) -> Tokenizer:
    if model.tokenizer is None:
        raise ValueError("the model has no tokenizer, so a prompt must be a list of token ids")
    return model.tokenizer


def _message(item: Any) -> Mapping[str, Any]:
    match item:
        case {"role": str(), "content": str()}:
            return item
    raise ValueError(f"a message must have a 'role' and a 'content' string, got {item!r:.80}")


def _is_id(token: Any) -> bool:
    if isinstance(token, np.ndarray | jax.Array):
        return token.ndim == 0 and np.issubdtype(token.dtype, np.integer)
    return isinstance(token, int | np.integer)


def _ids(prompt: Any, name: str) -> list[int]:
    tokens = prompt.tolist() if isinstance(prompt, np.ndarray | jax.Array) else prompt
    is_list = isinstance(tokens, Sequence) and not isinstance(tokens, bytes)
    if not is_list or not all(map(_is_id, tokens)):
        raise ValueError(f"a {name} must be text, messages or token ids, got {prompt!r:.80}")
    return [int(token) for token in tokens]
