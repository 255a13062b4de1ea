"""An attention layer's state: a pool of pages, of which by default each sequence has one."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops import PagedKVCache, attention, paged_attention
from jaxops._core.export import at_most, exportable, positive
from jaxops._core.rows import picked_tokens
from jaxops._models.blocks.state import Room, State, Tokens
from jaxops._models.pytrees import pytree, static

_LEAST_SPARE, _MOST_SPARE = 32, 256  # Beyond its window, a ring has room for a quarter more.


@exportable
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KeyValues(State):
    """With a sliding `window` the page may be a ring, in which new tokens replace the oldest.

    A ring keeps `spare` tokens more than the next one will see. Other pages have 0 there.
    """

    split_axes: ClassVar = {"pool": 1}

    pool: PagedKVCache
    capacity: int = static()
    window: int | None = static()
    spare: int = static()

    @classmethod
    def empty(
        cls, room: Room, kv_heads: int, head_dim: int, window: int | None, is_ring: bool
    ) -> "KeyValues":
        size, spare = room.capacity, 0
        if window and is_ring:
            spare = max(min(window // 4, _MOST_SPARE), _LEAST_SPARE)
            size = jax.core.min_dim(size, window - 1 + spare)
        sizes = positive(room.rows), positive(size), kv_heads, head_dim
        return cls(PagedKVCache.create(*sizes, dtype=room.dtype), room.capacity, window, spare)

    def _table(self, tokens: Tokens) -> Array:
        if tokens.places:
            return tokens.places.pages[self.window or 0]
        columns = -(-self.capacity // self.pool.page_size)
        return lax.broadcasted_iota("int32", (tokens.lengths.size, columns), 0)

    def read(self, query: Array, tokens: Tokens, **how: Any) -> Array:
        """The attention of new tokens that have been stored already."""
        sequences = self._table(tokens), tokens.kv_lengths, tokens.cu_seqlens
        how["local_window_size"] = self.window and self.window - 1
        return paged_attention(query, self.pool, *sequences, **how)

    def attend(
        self, query: Array, key: Array, value: Array, tokens: Tokens, **how: Any
    ) -> tuple[Array, "KeyValues"]:
        """Stores the new tokens, and gives each one's attention to those up to it."""
        table = self._table(tokens)
        how["local_window_size"] = self.window and self.window - 1

        def at_once(pool: PagedKVCache, inputs: tuple[Array, ...]) -> tuple[PagedKVCache, Array]:
            query, key, value, *sequences = inputs
            pool = pool.write(key, value, table, *sequences)
            return pool, paged_attention(query, pool, table, *sequences, **how)

        count, size = query.shape[0], self.spare
        is_ring = size and not tokens.places and not at_most(self.capacity, self.pool.page_size)
        if not is_ring or at_most(tokens.longest, size):
            pool, y = at_once(self.pool, (query, key, value, tokens.kv_lengths, tokens.cu_seqlens))
            return y, dataclasses.replace(self, pool=pool)

        # More tokens at once would overwrite what the first of them must see.
        starts = size * jnp.arange(positive(-(-count // size)), dtype=jnp.int32)[:, None]
        slices = (x.at[starts + jnp.arange(size)].get(mode="clip") for x in (query, key, value))
        bounds = tokens.cu_seqlens - starts
        kv_lengths = tokens.kv_lengths - jnp.diff(jnp.maximum(bounds, size))
        pool, y = lax.scan(at_once, self.pool, (*slices, kv_lengths, bounds.clip(0, size)))
        return lax.collapse(y, 0, 2)[jnp.arange(count)], dataclasses.replace(self, pool=pool)

    def take(self, rows: Array, lengths: Array) -> "KeyValues":
        stores, structure = jax.tree.flatten(self)
        return jax.tree.unflatten(structure, picked_tokens(tuple(stores), rows, lengths))


@pytree
class Uncached:
    """Stands in for `KeyValues` where `tokens.rows` are read whole. It has only their own."""

    window: int | None = static()
    key: Any = None
    value: Any = None

    def read(self, query: Array, tokens: Tokens, **how: Any) -> Array:
        assert tokens.rows
        lengths = tokens.rows.lengths
        rows = (x.reshape(lengths.size, -1, *x.shape[1:]) for x in (query, self.key, self.value))
        how |= {"query_seq_lengths": lengths, "segment_ids": tokens.rows.segment_ids}
        window = self.window and self.window - 1
        return attention(*rows, is_causal=True, local_window_size=window, **how).reshape(
            query.shape
        )

    def attend(
        self, query: Array, key: Array, value: Array, tokens: Tokens, **how: Any
    ) -> tuple[Array, "Uncached"]:
        own = Uncached(self.window, key, value)
        return own.read(query, tokens, **how), own
