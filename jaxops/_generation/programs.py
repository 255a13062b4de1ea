"""The programs that generation compiles. Each updates its cache in place."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._generation.sampler import Sampler
from jaxops._generation.transcript import NO_TOKEN, Transcript
from jaxops._models import Cache, Model
from jaxops._models.cache import recording, rewound
from jaxops._models.mesh import own_rows


def empty_cache(model: Model, rows: int, capacity: int, dtype: DTypeLike | None) -> Cache:
    return model.init_cache(rows, capacity, dtype=dtype)


def read(model: Model, cache: Cache, tokens: Array, lengths: Array) -> tuple[Array, Cache]:
    """The logits [rows, V] that follow each row's tokens."""
    logits, cache = model(tokens, cache, lengths=lengths, last_only=True)
    return logits[:, 0], cache


def draw(sampler: Sampler, logits: Array, transcript: Transcript, active: Array) -> Transcript:
    return sampler.draw(logits, transcript, active)[0]


def decode(
    model: Model,
    cache: Cache,
    sampler: Sampler,
    transcript: Transcript,
    budgets: Array,
    undoable: bool,
) -> tuple[Transcript, Cache]:
    """Continues each prompt from its last token, until it ends or has spent its budget."""

    def step(carry: Any) -> Any:
        budgets, transcript, cache = carry
        active = budgets > 0
        lengths = transcript.in_every_row(active.astype(jnp.int32))
        logits, cache = model(transcript.last(), cache, lengths=lengths)
        transcript, tokens = sampler.draw(logits[:, 0], transcript, active)
        return jnp.where(sampler.is_end[tokens], 0, budgets - 1), transcript, cache

    start = budgets, transcript, recording(cache, undoable)
    _, transcript, cache = lax.while_loop(lambda carry: (carry[0] > 0).any(), step, start)
    return transcript, recording(cache, False)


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
    logits, cache = model(
        jnp.concatenate([transcript.last(), transcript.in_every_row(drafts)], axis=1),
        recording(cache, True),
        lengths=transcript.in_every_row(lengths),
    )
    expected = jnp.pad(drafts, [(0, 0), (0, 1)], constant_values=NO_TOKEN)

    def step(carry: Any) -> Any:
        active, place, transcript = carry
        transcript, tokens = sampler.draw(logits[:, place], transcript, active)
        active &= (tokens == expected[:, place]) & (tokens != NO_TOKEN) & ~sampler.is_end[tokens]
        return active, place + 1, transcript

    *_, transcript = lax.while_loop(lambda carry: carry[0].any(), step, (active, 0, transcript))
    kept = jnp.minimum(cache.lengths, own_rows(transcript.lengths - 1, cache))
    return transcript, rewound(recording(cache, False), kept)
