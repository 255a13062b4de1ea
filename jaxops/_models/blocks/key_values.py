"""An attention layer's state: a pool of pages, of which by default each sequence has one."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops import PagedKVCache, paged_attention
from jaxops._core.export import at_most, exportable, positive
from jaxops._core.rows import picked_tokens
from jaxops._models.blocks.state import Room, State, Tokens
from jaxops._models.pytrees import static

_LEAST_SPARE, _MOST_SPARE = 32, 256  # Beyond its window, a ring has room for a quarter more.


def _page_size(capacity: int, window: int | None, spare: int) -> int:
    return positive(jax.core.min_dim(capacity, window - 1 + spare) if window else capacity)


@exportable
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KeyValues(State):
    """With a sliding `window` the page is a ring, in which new tokens replace the oldest.

    It keeps `spare` tokens more than the next one will see.
    """

    split_axes: ClassVar = {"pool": 1}

    pool: PagedKVCache
    capacity: int = static()
    window: int | None = static()
    spare: int = static()

    @classmethod
    def empty(cls, room: Room, kv_heads: int, head_dim: int, window: int | None) -> "KeyValues":
        spare = max(min((window or 0) // 4, _MOST_SPARE), _LEAST_SPARE)
        sizes = positive(room.rows), _page_size(room.capacity, window, spare), kv_heads, head_dim
        return cls(PagedKVCache.create(*sizes, dtype=room.dtype), room.capacity, window, spare)

    def attend(
        self, query: Array, key: Array, value: Array, tokens: Tokens, **how: Any
    ) -> tuple[Array, "KeyValues"]:
        """Stores the new tokens, and gives each one's attention to those up to it."""
        places, shape = (
            tokens.places,
            (tokens.lengths.size, -(-self.capacity // self.pool.page_size)),
        )
        table = (
            places.pages[self.window or 0] if places else lax.broadcasted_iota("int32", shape, 0)
        )
        how["local_window_size"] = self.window and self.window - 1

        def at_once(pool: PagedKVCache, inputs: tuple[Array, ...]) -> tuple[PagedKVCache, Array]:
            query, key, value, *sequences = inputs
            pool = pool.write(key, value, table, *sequences)
            return pool, paged_attention(query, pool, table, *sequences, **how)

        count, size = query.shape[0], self.spare
        is_ring = not places and self.window and not at_most(self.capacity, self.pool.page_size)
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
