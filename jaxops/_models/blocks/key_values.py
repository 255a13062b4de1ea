"""An attention layer's state: a pool of pages, in which each sequence has its own run."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import min_dim

from jaxops import PagedKVCache, paged_attention
from jaxops._core.export import at_most, exportable, positive
from jaxops._models.blocks.state import UNLIMITED, Room, State, Tokens

_PAGE = 64
_LEAST_SPARE, _MOST_SPARE = 32, 256  # Beyond its window, a ring has room for a quarter more.


def _pages_for(capacity: int, ring: int) -> int:
    return positive(-(-(capacity if ring == UNLIMITED else min_dim(capacity, ring)) // _PAGE))


@exportable
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KeyValues(State):
    """With a sliding window a sequence's pages form a ring, where new tokens replace the oldest.

    Attributes:
        ring: The tokens that a sequence keeps.
        spare: How many of those are not needed to complete the window of the next token.
    """

    split_axes: ClassVar = {"pool": 1}

    pool: PagedKVCache
    capacity: int = dataclasses.field(metadata={"static": True})
    ring: int = dataclasses.field(metadata={"static": True})
    spare: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, room: Room, kv_heads: int, head_dim: int, window: int | None) -> "KeyValues":
        ring = spare = UNLIMITED
        if window:
            wanted = max(min(window // 4, _MOST_SPARE), _LEAST_SPARE, room.undo + 1)
            ring = _pages_for(window - 1 + wanted, UNLIMITED) * _PAGE
            spare = ring - (window - 1)
        pages = positive(room.rows) * _pages_for(room.capacity, ring)
        pool = PagedKVCache.create(pages, _PAGE, kv_heads, head_dim, dtype=room.dtype)
        return cls(pool, room.capacity, ring, spare)

    @property
    def limit(self) -> int:
        return self.capacity

    @property
    def reach(self) -> int:
        return UNLIMITED if at_most(self.capacity, self.ring) else self.spare

    def _table(self, rows: Array) -> Array:
        each = _pages_for(self.capacity, self.ring)
        columns = jnp.arange(_pages_for(self.capacity, UNLIMITED), dtype=jnp.int32)
        return rows[:, None] * each + columns % each

    def attend(
        self, query: Array, key: Array, value: Array, tokens: Tokens, window: int | None, **how: Any
    ) -> tuple[Array, "KeyValues"]:
        """Stores the new tokens, and gives each one's attention to those up to it."""
        if (found := self.pool.kv_heads) != key.shape[1]:
            raise ValueError(f"model: cache must have {key.shape[1]} KV heads, got {found}")
        if self.reach != UNLIMITED and window != self.ring - self.spare + 1:
            raise ValueError("model: the cache was made for another sliding window")
        table = self._table(jnp.arange(tokens.lengths.size, dtype=jnp.int32))
        how["local_window_size"] = None if window is None else window - 1

        def at_once(pool: PagedKVCache, inputs: tuple[Array, ...]) -> tuple[PagedKVCache, Array]:
            query, key, value, *sequences = inputs
            pool = pool.write(key, value, table, *sequences)
            return pool, paged_attention(query, pool, table, *sequences, **how)

        count, size = query.shape[0], self.reach
        if size == UNLIMITED or at_most(tokens.longest, size):
            pool, y = at_once(self.pool, (query, key, value, tokens.kv_lengths, tokens.cu_seqlens))
            return y, dataclasses.replace(self, pool=pool)

        # More tokens at once would overwrite what the first of them must see.
        def sliced(x: Array) -> Array:
            return jnp.take(x, starts + jnp.arange(size), axis=0, mode="clip")

        starts = size * jnp.arange(positive(-(-count // size)), dtype=jnp.int32)[:, None]
        bounds = tokens.cu_seqlens - starts
        later = jnp.diff(jnp.maximum(bounds, size))
        slices = *map(sliced, (query, key, value)), tokens.kv_lengths - later, bounds.clip(0, size)
        pool, y = lax.scan(at_once, self.pool, slices)
        y = jnp.take(lax.collapse(y, 0, 2), jnp.arange(count), axis=0)
        return y, dataclasses.replace(self, pool=pool)

    def grown(self, capacity: int) -> "KeyValues":
        old, new = (_pages_for(size, self.ring) for size in (self.capacity, capacity))

        def padded(x: Array) -> Array:
            rows = x.reshape(-1, old, *x.shape[1:])
            more = [(0, (new - old) * (axis == 1)) for axis in range(rows.ndim)]
            return lax.collapse(jnp.pad(rows, more), 0, 2)

        return dataclasses.replace(self, pool=jax.tree.map(padded, self.pool), capacity=capacity)

    def take(self, rows: Array, lengths: Array) -> "KeyValues":
        each = _pages_for(self.capacity, self.ring)
        source = self._table(rows)[:, :each]
        if rows.size != lengths.size:
            pool = jax.tree.map(lambda x: x.at[source.ravel()].get(mode="clip"), self.pool)
            return dataclasses.replace(self, pool=pool)

        def move(column: Array, pool: PagedKVCache) -> PagedKVCache:
            return pool.copy_pages(source[:, column], jnp.arange(rows.size) * each + column)

        used = jnp.minimum(-(-lengths.max(initial=0) // _PAGE), each)
        return dataclasses.replace(self, pool=lax.fori_loop(0, used, move, self.pool))
