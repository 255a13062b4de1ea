"""Works across rows: maps over them, and picks those of a cache, in place if it can."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxops._core import checks, sharding
from jaxops._core.derivatives import differentiable_like
from jaxops._core.export import at_most

Stores = tuple[Array, ...]  # Each is [B, K, S, ...].


def for_each(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """Maps a function of one row over the `rank` leading axes of all its arguments."""
    return function if rank == 0 else jax.vmap(for_each(function, rank - 1))


def where(condition: Array, x: Array, otherwise: Any = 0) -> Array:
    """`jnp.where`, for a condition on the leading axes."""
    return jnp.where(lax.expand_dims(condition, range(condition.ndim, x.ndim)), x, otherwise)


def checked(op: str, rows: Any, lengths: Array) -> Array:
    """A user's choice among the rows of a cache, which have these `lengths`."""
    rows = checks.integers(op, "rows", rows)
    checks.shape(op, "rows", rows.shape, "B'")
    checks.shape(op, "the cache's lengths", lengths.shape, "B")
    known = [] if isinstance(rows, jax.core.Tracer) else rows.tolist()
    if absent := [row for row in known if row < 0 or at_most(lengths.size, row)]:
        raise ValueError(f"{op}: a cache of {lengths.size} rows has no row {absent[0]}")
    return rows


def picked(x: Array, rows: Array, missing: int = 0) -> Array:
    """`x[rows]`, with `missing` for a row that does not exist."""
    new = x.at[rows].get(mode="fill", fill_value=missing, wrap_negative_indices=False)
    if new.shape != x.shape:
        return new
    # Alone, a gather would lose the Auto sharding of the rows.
    return where(_moves(rows), new, x)


def _moves(rows: Array) -> Array:
    return rows != jnp.arange(rows.shape[0])


def picked_tokens(stores: Stores, rows: Array, lengths: Array) -> Stores:
    """`picked` of each store, as far as the new rows' `lengths`."""

    def gathered(rows: Array, lengths: Array, *stores: Array) -> Stores:
        return tuple(picked(x, rows) for x in stores)

    if rows.shape[0] != stores[0].shape[0]:
        return gathered(rows, lengths, *stores)
    return differentiable_like(_in_place, gathered)(rows, lengths, *stores)


def _in_place(rows: Array, lengths: Array, *stores: Array) -> Stores:
    capacity = stores[0].shape[2]
    longest = largest(jnp.where(_moves(rows), lengths, 0)).clip(0, capacity)

    def in_tiles(size: int) -> Stores:
        tile = jax.core.min_dim(size, capacity)

        def move(fresh: Array, x: Array) -> Array:
            # The last tile overlaps its neighbour, whose tokens must not move twice.
            start = jnp.minimum(fresh, capacity - tile)
            is_fresh = lax.expand_dims(start + jnp.arange(tile) >= fresh, range(1, x.ndim - 2))
            old = lax.dynamic_slice_in_dim(x, start, tile, 2)
            new = jnp.where(is_fresh, picked(old, rows), old)
            return lax.dynamic_update_slice_in_dim(x, new, start, 2)

        def step(i: Array, stores: Stores) -> Stores:
            return tuple(map(functools.partial(move, i * size), stores))

        first = tuple(sharding.varying_like(x, rows) for x in stores)
        return lax.fori_loop(0, -(-longest // size), step, first)

    # A GPU asks its host whether to go on, so a tile must be worth that.
    return lax.platform_dependent(cpu=lambda: in_tiles(16), default=lambda: in_tiles(512))


@custom_vmap
def largest(x: Array) -> Array:
    """One for all that `vmap` maps, which would otherwise run both branches of a `cond` on it, or
    copy the state of a loop at each step."""
    return x.max(initial=0)


@largest.def_vmap
def _(size: int, mapped: Sequence[bool], x: Array) -> tuple[Array, bool]:
    return largest(x), False
