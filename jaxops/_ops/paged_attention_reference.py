"""Paged attention in plain JAX: each sequence's queries are cut into tiles of `attention`'s.

Sequences with few queries make one tile each, and are solved together. The tiles of the others are
larger, and are solved one by one.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim, min_dim

from jaxops._core import export
from jaxops._core.rows import for_each, where
from jaxops._ops import attention_settings, pages
from jaxops._ops.attention_reference import Problem, Tile
from jaxops._ops.kv_storage import values_of

_FEW_QUERIES = 8
_QUERY_TILE = 128


@dataclasses.dataclass(frozen=True)
class _PagedTokens:
    """For each tile of queries, `count` keys or values of its `sequence` from its `origin`."""

    data: Array
    scale: Array | None
    table: pages.Table
    sequence: Array
    origin: Array
    count: int

    @property
    def heads_and_count(self) -> tuple[int, int]:
        return self.data.shape[1], self.count

    @property
    def bytes_per_token(self) -> int:
        return self.origin.size * self.data.shape[1] * self.data.shape[3] * self.data.dtype.itemsize

    def run(self, start: Array, count: int) -> Tile:
        positions = (self.origin + start)[..., None] + jnp.arange(count, dtype=jnp.int32)
        page, offset = self.table.locate(self.sequence[..., None], positions)
        scale = (
            None if self.scale is None else pages.entries(self.scale, page, offset)[..., None, :]
        )
        return Tile(
            values_of(pages.entries(self.data, page, offset)), scale, page < self.table.pages
        )


def reference(query: Array, **others: Any) -> Array | tuple[Array, Array]:
    stacked = "cached_key", "cached_value", "key_scale", "value_scale"
    own = {
        name: others.pop(name) for name in (*stacked, "page_indices", "kv_lengths", "cu_seqlens")
    }
    return for_each(functools.partial(_attend, **others), query.ndim - 3)(query, **own)


def _attend(
    query: Array,
    cached_key: Array,
    cached_value: Array,
    key_scale: Array | None,
    value_scale: Array | None,
    page_indices: Array,
    kv_lengths: Array,
    cu_seqlens: Array,
    traced_left: Array | None,
    left: int | None,
    residual: bool,
    **scores: Any,
) -> Array | tuple[Array, Array]:
    tokens, count = query.shape[0], kv_lengths.size
    table = pages.Table(page_indices, cached_key)
    sequences = pages.NewTokens(tokens, kv_lengths, cu_seqlens)
    reach = attention_settings.reach(left, traced_left)

    def solve(
        sequence: Array, first: Array, size: int, may_be_idle: bool = False
    ) -> tuple[Array, Array]:
        """For tiles of `size` queries, which start at index `first` of their `sequence`."""
        index = first[..., None] + jnp.arange(size, dtype=jnp.int32)
        position = sequences.first_position[sequence][..., None] + index
        is_real = index < sequences.count[sequence][..., None]
        high = jnp.where(is_real, position.clip(-1) + 1, 0)
        low = jnp.zeros_like(high) if reach is None else (position.clip(0) - reach).clip(0)
        # Counted from a tile's first key, a window's cost does not follow the table's size.
        origin = low[..., :1]
        keys = min_dim(
            table.capacity, attention_settings.MAX_REACH if left is None else left + size
        )
        stored = functools.partial(
            _PagedTokens, table=table, sequence=sequence, origin=origin[..., 0], count=keys
        )
        own = query.at[sequences.begin[sequence][..., None] + index].get(mode="clip")
        return Problem(
            query=jnp.where((low < high)[..., None, None], own, 0),
            keys=stored(cached_key, key_scale),
            values=stored(cached_value, value_scale),
            low=low - origin,
            high=high - origin,
            position=position - origin,
            is_real=is_real,
            **attention_settings.for_reference(**scores),
            may_be_idle=may_be_idle,
        ).solve()

    # As many queries as a sequence has on average, so these tiles are mostly full or few.
    few = max_dim(min_dim(tokens // max_dim(count, 1), _FEW_QUERIES), 1)
    is_short = sequences.count <= few
    results = (
        jnp.zeros((*query.shape[:2], cached_value.shape[-1]), query.dtype),
        jnp.full(query.shape[:2], -jnp.inf, jnp.promote_types(query.dtype, jnp.float32)),
    )
    has_long = not export.at_most(tokens, few)
    if count == 1 and has_long:
        is_short = jnp.zeros_like(is_short)
    elif 0 not in (tokens, count):
        together = functools.partial(solve, size=few)
        results = _in_tiles(results, together, sequences, is_short, few, min_dim(count, tokens))
    if has_long and count != 0:
        size = min_dim(tokens, _QUERY_TILE)
        long = max_dim(min_dim(count, tokens // (few + 1)), 1)
        most = export.positive((tokens + long * (size - 1)) // size)
        each = functools.partial(solve, size=size, may_be_idle=not export.at_most(most, 2))
        one_by_one = functools.partial(_one_by_one, each)
        results = _in_tiles(results, one_by_one, sequences, ~is_short, size, most)
    return results if residual else results[0]


def _in_tiles(
    results: Any,
    solve: Callable[[Array, Array], Any],
    sequences: pages.NewTokens,
    chosen: Array,
    size: int,
    most: int,
) -> Any:
    """`results`, with those of the `chosen` sequences, which make at `most` so many tiles."""
    tiles = jnp.where(chosen, -(-sequences.count // size), 0)
    ends = jnp.cumsum(tiles, dtype=jnp.int32)
    starts, numbers = ends - tiles, jnp.arange(most, dtype=jnp.int32)
    sequence = pages.count_at_most(ends[:-1], numbers)
    solved = solve(sequence, (numbers - starts[sequence]) * size)
    owner, index = sequences.owners()

    def merged(old: Array, new: Array) -> Array:
        new = new.at[starts[owner] + index // size, index % size].get(mode="clip")
        return where(tiles[owner] > 0, new.astype(old.dtype), old)

    return jax.tree.map(merged, results, solved)


def _one_by_one(solve: Callable[[Array, Array], Any], *tiles: Array) -> Any:
    return lax.map(jax.checkpoint(lambda tile: solve(*tile)), tiles)
