"""Reads rows of tokens whole and with no cache, as training does."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer

from jaxops._core import checks
from jaxops._core.export import positive
from jaxops._models import decoder
from jaxops._models.blocks import Places, Room, Rows, Tokens
from jaxops._models.blocks.state import UNLIMITED
from jaxops._models.decoder import Config, Weights
from jaxops._models.parallel import Shards
from jaxops._models.recomputing import by_rows

_SCORED_AT_ONCE = 256  # Rows of logits, which are large.


def is_real(lengths: Array, length: int) -> Array:
    return jnp.arange(length) < lengths[:, None]


def starts(ids: Array, lengths: Array | None, segment_ids: Array | None) -> Array:
    """[B, T]: whether a sequence begins at each token. Padding belongs to the last."""
    is_first = jnp.broadcast_to(jnp.arange(ids.shape[1]) == 0, ids.shape)
    if segment_ids is None:
        return is_first
    changes = segment_ids != jnp.roll(segment_ids, 1, axis=1)
    return is_first | (changes if lengths is None else changes & is_real(lengths, ids.shape[1]))


def explain_strays(op: str, vocab_size: int, tokens: Array, lengths: Array) -> None:
    strays = ((tokens < 0) | (tokens >= vocab_size)) & is_real(lengths, tokens.shape[1])
    if not isinstance(strays, Tracer) and strays.any():
        stray = jnp.max(tokens, where=strays, initial=jnp.iinfo(tokens.dtype).min)
        raise ValueError(f"{op}: the token {stray} is outside the vocabulary of {vocab_size}")


def checked(
    op: str, config: Config, tokens: Any, lengths: Any, segment_ids: Any, max_segments: int | None
) -> tuple[tuple[Any, ...], int]:
    """The three arrays, and the most segments in a row."""
    tokens = checks.integers(op, "tokens", tokens)
    checks.shape(op, "tokens", tokens.shape, "batch", "length")
    batch, length = tokens.shape
    if lengths is not None:
        lengths = checks.integers(op, "lengths", lengths)
        checks.shape(op, "lengths", lengths.shape, batch)
    counts = jnp.full(batch, length) if lengths is None else lengths
    explain_strays(op, config.vocab_size, tokens, counts)
    if segment_ids is None:
        return (tokens, lengths, None), 1
    checks.integers(op, "segment_ids", segment_ids)
    segment_ids = checks.array(op, "segment_ids", segment_ids)  # Saturating would make ids equal.
    checks.shape(op, "segment_ids", segment_ids.shape, batch, length)
    given = tokens, lengths, segment_ids
    most = length if max_segments is None else checks.static_int(op, "max_segments", max_segments)
    largest = starts(*given).sum(axis=1).max(initial=0)
    found = None if isinstance(largest, Tracer) else int(largest)
    if most < (found or min(length, 1)):
        raise ValueError(f"{op}: max_segments must be at least {found or 1}, got {most}")
    if found and max_segments is None:  # Few sizes, since each is compiled.
        is_recurrent = any(block.is_recurrent for block in config.blocks)
        most = 1 << (found - 1).bit_length() if is_recurrent else length
    return given, most


def hidden_states(
    config: Config,
    weights: Weights,
    shards: Shards,
    ids: Array,
    lengths: Array | None,
    segment_ids: Array | None,
    max_segments: int,
    remat: bool,
) -> Array:
    """[B, T, width] after the last norm. Padding gives zeros, and too many segments NaN.

    On a mesh, it takes one device's shard and rows.
    """
    (batch, length), begins = ids.shape, starts(ids, lengths, segment_ids)
    counts = jnp.full(batch, length, jnp.int32) if lengths is None else lengths.clip(0, length)
    real, steps = is_real(counts, length), jnp.arange(length, dtype=jnp.int32)
    numbers = jnp.cumsum(begins, axis=1, dtype=jnp.int32)
    is_kept = begins & (numbers <= max_segments)
    bounds = jnp.flatnonzero(is_kept, size=batch * max_segments + 1, fill_value=ids.size)
    sizes = jnp.diff(bounds := bounds.astype(jnp.int32))
    # Each recurrence starts from zeros and stores nothing, so one row of state serves them all.
    places = Places({}, jnp.zeros_like(sizes), jnp.full_like(sizes, -1), None)
    positions = (steps - lax.cummax(jnp.where(begins, steps, 0), axis=1)).ravel()
    rows = Rows(counts, None if segment_ids is None else numbers)
    skipping = None if lengths is None else real.ravel()
    tokens = Tokens(bounds, sizes, sizes, positions, skipping, places, UNLIMITED, rows)

    config, room = config.within(length), Room(1, 0, jnp.float32, shards)
    states = [block.state_without_cache(room) for block in config.blocks]
    ids = jnp.where(real, ids, 0).ravel()
    h, _ = decoder.hidden_states(config, weights, ids, states, tokens, shards, remat=remat)
    if lengths is not None:
        h = jnp.where(real.reshape(-1, 1), h, 1)  # Zeros would make NaN in a norm with no eps.
    h = config.norm(weights.norm, h).reshape(batch, length, -1)
    if segment_ids is not None:
        h *= jnp.where(numbers[:, -1] > max_segments, jnp.nan, 1)[:, None, None]
    return h if lengths is None else jnp.where(real[..., None], h, 0)


def logits(
    config: Config, weights: Weights, shards: Shards, ids: Array, lengths: Array, last_only: bool
) -> Array:
    h = hidden_states(config, weights, shards, ids, lengths, None, max_segments=1, remat=False)
    if last_only:
        h = jnp.take_along_axis(h, (lengths.clip(1, ids.shape[1]) - 1)[:, None, None], axis=1)
    return decoder.head(config, weights.logit_matrix, h, shards, None)


def token_logprobs(
    config: Config,
    weights: Weights,
    shards: Shards,
    ids: Array,
    lengths: Array | None,
    segment_ids: Array | None,
    temperature: Array,
    max_segments: int,
    remat: bool,
    return_entropy: bool,
) -> tuple[Array, ...]:
    """[B, T - 1] of the log-probabilities, and perhaps of the entropies."""
    given = ids, lengths, segment_ids
    h = hidden_states(config, weights, shards, *given, max_segments, remat)
    is_scored = ~starts(*given)
    if lengths is not None:
        is_scored &= is_real(lengths, ids.shape[1])
    temperature = jnp.where(temperature > 0, temperature, jnp.nan)

    def scores(x: Array, head: Any, temperature: Array, targets: Array, wanted: Array) -> Any:
        logits = decoder.head(config, head, x, shards, wanted) / temperature
        total = jax.nn.logsumexp(logits, axis=1, keepdims=True)
        chosen = jnp.take_along_axis(logits, targets[:, None], 1, wrap_negative_indices=False)
        results = [(chosen - total)[:, 0]]
        if return_entropy:
            results.append(jnp.sum(jnp.exp(logits - total) * (total - logits), axis=1))
        return [jnp.where(wanted, y, 0) for y in results]

    def of_chunk(chunk: tuple[Array, Array, Array]) -> list[Array]:
        return by_rows(scores, shards, chunk[0], weights.logit_matrix, temperature, *chunk[1:])

    count = positive(-(-ids.size // _SCORED_AT_ONCE))
    size = -(-ids.size // count) if isinstance(count, int) else _SCORED_AT_ONCE

    def in_chunks(x: Array) -> Array:
        x = lax.collapse(x, 0, 2)
        x = jnp.pad(x, [(0, count * size - ids.size)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(count, size, *x.shape[1:])

    targets, wanted = (jnp.roll(x, -1, axis=1) for x in (jnp.where(is_scored, ids, 0), is_scored))
    results = lax.map(of_chunk, (in_chunks(h), in_chunks(targets), in_chunks(wanted)))
    return tuple(y.ravel()[: ids.size].reshape(ids.shape)[:, :-1] for y in results)
