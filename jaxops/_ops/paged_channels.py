"""The channels that the keys in a pool of int8 use; `kv_int8` says why they matter.

Pages are shared and reused, so these belong to no page and to no pool. Each token has a bit for
every channel that its key uses, or that of a token before it. A query takes its own token's.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core import placement
from jaxops._core.rows import for_each
from jaxops._ops import kv_int8, pages

_BITS = np.uint32(1) << np.arange(32, dtype=np.uint32)


def words(channels: int) -> int:
    return -(-channels // _BITS.size)


def _packed(used: Array) -> Array:
    *others, channels = used.shape
    used = jnp.pad(used, [(0, 0)] * len(others) + [(0, -channels % _BITS.size)])
    return jnp.sum(used.reshape(*others, words(channels), _BITS.size) * _BITS, -1, jnp.uint32)


def unpacked(bits: Array, channels: int) -> Array:
    *others, count = bits.shape
    return (bits[..., None] & _BITS != 0).reshape(*others, count * _BITS.size)[..., :channels]


def _noted(pool: Array, page: Array, offset: Array) -> Array:
    """[t, k, words]. A token that lies nowhere may have used any channel."""
    bits = pages.entries(pool, page, offset).swapaxes(0, 1)
    return jnp.where((page < pool.shape[0])[:, None, None], bits, ~np.uint32(0))


@jax.jit
def of_each(key: Array) -> Array:
    """The bits of each key [..., T, K, D] alone."""
    return _packed(kv_int8.used_channels(key[..., None, :, :], None))


def accumulated(own: Array, pool: Array, table: pages.Table, sequences: pages.NewTokens) -> Array:
    """The bits to note for the new tokens, from their `own`."""
    owner, index = sequences.owners()
    first = sequences.first_position[owner]
    earlier = jnp.where(
        (first > 0)[:, None, None], _noted(pool, *table.locate(owner, first - 1)), 0
    )
    tokens = jnp.arange(sequences.tokens, dtype=jnp.int32)[:, None, None]
    last_use = lax.cummax(jnp.where(unpacked(own, own.shape[-1] * _BITS.size), tokens, -1))
    return earlier | _packed(last_use >= tokens - index[:, None, None])


@jax.jit
def within(
    query: Array, pool: Array, page_indices: Array, kv_lengths: Array, cu_seqlens: Array
) -> Array:
    """`query` [..., T, N, D] with zeros outside the channels that each one's keys use."""

    def of_queries(pool: Array, page_indices: Array, *lengths: Array) -> Array:
        sequences = pages.NewTokens(query.shape[-3], *lengths)
        return _noted(pool, *sequences.locate(pages.Table(page_indices, pool)))[:, :, None]

    gather = for_each(of_queries, query.ndim - 3)
    bits = placement.rearranged(gather, pool, page_indices, kv_lengths, cu_seqlens)[..., 0, :]
    return kv_int8.within(query[..., None, :, :], unpacked(bits, query.shape[-1]))[..., 0, :, :]
