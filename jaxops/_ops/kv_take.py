"""Picks rows of a cache. Only the tokens that they hold are moved, a tile at a time, in place."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxops._core import sharding
from jaxops._core.op import differentiable_like
from jaxops._ops import products

Stores = tuple[Array, ...]  # Each is [B, K, S, ...].


def picked(x: Array, rows: Array, missing: bool = False) -> Array:
    """`x[rows]`, with `missing` for a row that does not exist."""
    new = x.at[rows].get(mode="fill", fill_value=missing, wrap_negative_indices=False)
    if new.shape != x.shape:
        return new
    # Alone, a gather would lose the Auto sharding of the rows.
    return jnp.where(lax.expand_dims(_moves(rows), range(1, x.ndim)), new, x)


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
    longest = _largest(jnp.where(_moves(rows), lengths, 0)).clip(0, capacity)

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
    return products.with_size(in_tiles, cpu=16, accelerator=512)


@custom_vmap
def _largest(x: Array) -> Array:
    """One for all that `vmap` maps: a loop with several ends would copy its state at each step."""
    return x.max(initial=0)


@_largest.def_vmap
def _(size: int, mapped: Sequence[bool], x: Array) -> tuple[Array, bool]:
    return _largest(x), False
