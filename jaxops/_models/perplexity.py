"""A model's perplexity on a text, by the method of llama.cpp's llama-perplexity."""

import dataclasses
import itertools
import sys
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops._core.compiling import compiled
from jaxops._models.cache import Cache
from jaxops._models.model import Model
from jaxops._text.tokenizer import frame

_STEP = 256  # Tokens in one call, whose logits are all in memory at once.


@dataclasses.dataclass(frozen=True)
class Perplexity:
    """`tokens` counts those that were scored."""

    perplexity: float
    standard_error: float
    tokens: int
    chunks: int


def measure(
    model: Model,
    text: str,
    *,
    context_size: int = 512,
    max_chunks: int | None = None,
    cache_dtype: DTypeLike | None = None,
    progress: Callable[[float], object] = lambda fraction: None,
) -> Perplexity:
    """Cuts the text into chunks of `context_size` tokens, and scores the second half of each."""
    chunks = _chunks(model, text, context_size, max_chunks)
    model, half = dataclasses.replace(model, tokenizer=None), context_size // 2
    step = min(context_size - half, _STEP)
    losses = []
    for index, chunk in enumerate(chunks):
        cache = model.init_cache(1, context_size, dtype=cache_dtype)
        for start in [*range(0, half, step), *range(half, context_size - 1, step)]:
            end = min(start + step, half if start < half else context_size - 1)
            targets = None if start < half else _padded(chunk[start + 1 : end + 1], step)
            inputs = model, cache, _padded(chunk[start:end], step), end - start, targets
            loss, cache = compiled(_read, *inputs)(*inputs)
            losses.append(np.asarray(loss, np.float64)[: end - start])
        progress((index + 1) / len(chunks))

    scored = np.concatenate(losses)
    with np.errstate(over="ignore", invalid="ignore"):
        perplexity = float(np.exp(scored.mean()))
    if not np.isfinite(perplexity):
        raise ValueError(f"the perplexity is {perplexity}: the model's weights may be damaged")
    error = perplexity * float(scored.std()) / max(scored.size - 1, 1) ** 0.5
    return Perplexity(perplexity, error, scored.size, len(chunks))


def _chunks(model: Model, text: str, size: int, max_chunks: int | None) -> np.ndarray:
    if model.tokenizer is None:
        raise ValueError("the model has no tokenizer")
    if size < 3:
        raise ValueError(f"the context size must be at least 3, got {size}")
    if size > model.config.context_size:
        warnings.warn(f"the model was made for {model.config.context_size} tokens", stacklevel=1)
    needed = None if max_chunks is None else min(max(max_chunks, 2) * size, sys.maxsize)
    ids = model.tokenizer.iter_encode(text, parse_special_tokens=False)
    tokens = np.fromiter(itertools.islice(ids, needed), np.int64)
    if tokens.size < 2 * size:
        raise ValueError(
            f"the text has {tokens.size} tokens, and a context size of {size} needs {2 * size}"
        )
    if tokens.max() >= model.config.vocab_size:
        raise ValueError(f"the tokenizer gives the id {tokens.max()}, which the model lacks")
    chunks = tokens[: tokens.size // size * size].reshape(-1, size)[:max_chunks].astype(np.int32)
    if before := frame(model.tokenizer)[0]:
        chunks[:, 0] = before[0]
    return chunks


def _padded(tokens: np.ndarray, size: int) -> np.ndarray:
    return np.pad(tokens, (0, size - len(tokens)))


def _read(
    model: Model, cache: Cache, tokens: Array, count: Array, targets: Array | None
) -> tuple[Array, Cache]:
    """The loss at each of the `targets`, if there are any."""
    logits, cache = model(tokens[None], cache, lengths=count[None], last_only=targets is None)
    if targets is None:
        return jnp.zeros(0), cache
    chosen = jnp.take_along_axis(logits[0], targets[:, None], axis=-1)[:, 0]
    return jax.nn.logsumexp(logits[0], axis=-1) - chosen, cache
