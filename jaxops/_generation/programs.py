"""The programs that generation compiles. Each updates its cache in place."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._generation.sampler import Sampler
from jaxops._generation.transcript import NO_TOKEN, Transcript
from jaxops._models import Cache, Model, parallel
from jaxops._models import cache as caches
from jaxops._models.blocks import Room
from jaxops._models.model import empty_cache, read_locally


def start(model: Model, room: Room) -> Cache:
    """On a mesh, rows are added until the devices divide them."""
    spare = -room.rows % parallel.size_of(model.mesh, parallel.DATA)
    return empty_cache(model.config, model.mesh, dataclasses.replace(room, rows=room.rows + spare))


def _logits(
    model: Model, cache: Cache, tokens: Array, lengths: Array, **how: bool
) -> tuple[Array, Cache]:
    """On a mesh, each device reads its own rows, and gets the logits of all."""
    ids, lengths = (parallel.own_rows(x, cache.lengths.size) for x in (tokens, lengths))
    logits, cache = read_locally(model, ids, cache, lengths, **how)
    return parallel.all_rows(logits, len(tokens)), cache


def read(model: Model, cache: Cache, tokens: Array, lengths: Array) -> tuple[Array, Cache]:
    """The logits [rows, V] that follow each row's tokens."""
    logits, cache = _logits(model, cache, tokens, lengths, last_only=True)
    return logits[:, 0], cache


def draw(sampler: Sampler, logits: Array, transcript: Transcript, active: Array) -> Transcript:
    return sampler.draw(logits, transcript, active)[0]


def decode(
    model: Model,
    cache: Cache,
    sampler: Sampler,
    transcript: Transcript,
    budgets: Array,
    forgets: bool,
) -> tuple[Transcript, Cache]:
    """Continues each prompt from its last token, until it ends or has spent its budget.

    If it `forgets`, the cache comes back as it was.
    """

    def step(carry: Any) -> Any:
        budgets, transcript, cache = carry
        active = budgets > 0
        lengths = transcript.in_every_row(active.astype(jnp.int32))
        logits, cache = _logits(model, cache, transcript.last(), lengths)
        transcript, tokens = sampler.draw(logits[:, 0], transcript, active)
        return jnp.where(sampler.is_end[tokens], 0, budgets - 1), transcript, cache

    carry = budgets, transcript, cache
    _, transcript, longer = lax.while_loop(lambda carry: (carry[0] > 0).any(), step, carry)
    return transcript, caches.restored(longer, cache) if forgets else longer


def verify(
    model: Model,
    cache: Cache,
    sampler: Sampler,
    transcript: Transcript,
    drafts: Array,
    active: Array,
) -> tuple[Transcript, Cache]:
    """Reads each prompt's last token and its `drafts` [B, K], padded with NO_TOKEN, in one pass.

    Then it draws as `decode` would, for as long as the draws equal the drafts. So the text is that
    of plain decoding with the same seed, whatever was drafted. Rejected drafts leave the cache.
    """
    lengths = jnp.where(active, 1 + (drafts != NO_TOKEN).sum(axis=1, dtype=jnp.int32), 0)
    tokens = jnp.concatenate([transcript.last(), transcript.in_every_row(drafts)], axis=1)
    logits, longer = _logits(
        model, cache, tokens, transcript.in_every_row(lengths), are_drafts=True
    )
    expected = jnp.pad(drafts, [(0, 0), (0, 1)], constant_values=NO_TOKEN)

    def step(carry: Any) -> Any:
        active, place, transcript = carry
        transcript, tokens = sampler.draw(logits[:, place], transcript, active)
        active &= (tokens == expected[:, place]) & (tokens != NO_TOKEN) & ~sampler.is_end[tokens]
        return active, place + 1, transcript

    *_, transcript = lax.while_loop(lambda carry: carry[0].any(), step, (active, 0, transcript))
    kept = parallel.own_rows(transcript.lengths - 1, cache.lengths.size)
    return transcript, caches.accepting(longer, cache.lengths, jnp.minimum(longer.lengths, kept))
