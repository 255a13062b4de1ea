"""Attention in plain JAX: an online softmax over tiles, so memory is linear in the sequence.

Both loops have static lengths and rematerialised bodies, which makes that true of gradients too.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core import checks, sharding
from jaxops._core.op import differentiable_like
from jaxops._ops import products
from jaxops._ops.kv_cache import values_of

_QUERY_TILE = 256
_KEY_TILE = 512
# With `kv_indices` every query gathers keys of its own, so a tile holds that many times more.
_SPARSE_QUERY_TILE = 8
# Each tile costs a GPU a dozen launches and a conditional. So an accelerator's tile is enough work
# to pay for those: it grows until its values or its scores take this many bytes.
_ACCELERATOR_TILE_BYTES = 1 << 26


class _Softmax(NamedTuple):
    """A softmax over some of the keys, for queries [..., k, g, t]."""

    peak: Array
    total: Array  # Of exp(score - peak).
    weighted: Array  # [..., e]: the values, summed with those weights.

    def including(self, scores: Array, weigh: Callable[[Array], Array]) -> "_Softmax":
        # The result does not depend on the peak, so neither does its derivative.
        peak = lax.stop_gradient(jnp.maximum(self.peak, scores.max(axis=-1)))
        origin = jnp.where(peak == -jnp.inf, 0, peak)
        decay = lax.stop_gradient(jnp.exp(self.peak - origin))
        weights = jnp.exp(scores - origin[..., None])
        total = self.total * decay + weights.sum(axis=-1)
        return _Softmax(peak, total, self.weighted * decay[..., None] + weigh(weights))

    def finish(self) -> tuple[Array, Array]:
        """The output and the log-sum-exp."""
        total = jnp.where(self.total == 0, 1, self.total)
        out = jnp.where((self.total == 0)[..., None], 0, self.weighted / total[..., None])
        return out, self.peak + jnp.log(total)


@dataclasses.dataclass(frozen=True)
class _Tokens:
    """Keys or values as they are stored."""

    data: Array
    head_major: bool  # [..., k, s, d], or else [..., s, k, d].
    scale: Array | None = None

    @property
    def heads_and_count(self) -> tuple[int, int]:
        outer, inner = self.data.shape[-3:-1]
        return (outer, inner) if self.head_major else (inner, outer)

    def run(self, start: Array, count: int) -> "_Tile":
        """The tokens from `start`, which all queries share."""
        if not self.head_major:
            return _Tile(_window(self.data, start, count, -3).swapaxes(-3, -2), None)
        scale = None if self.scale is None else _window(self.scale, start, count, -1)[..., None, :]
        return _Tile(values_of(_window(self.data, start, count, -2)), scale)

    def at(self, indices: Array) -> "_Tile":
        """Each query's own tokens, for indices [..., t, s]."""
        take = jax.vmap(lambda x, i: x.at[i].get(mode="clip"), (0 if self.head_major else 1, None))
        for _ in indices.shape[:-2]:
            take = jax.vmap(take)
        scale = None if self.scale is None else take(self.scale, indices)
        return _Tile(values_of(take(self.data, indices)), scale)


class _Tile(NamedTuple):
    """Some keys or values. The scales of int8 apply outside the products, which so stay narrow."""

    data: Array  # [..., k, s, d], or [..., k, t, s, d].
    scale: Array | None  # [..., k, 1 or t, s].

    @property
    def dtype(self) -> DTypeLike:
        """A float dtype that holds the data exactly."""
        return jnp.bfloat16 if self.data.dtype == jnp.int8 else self.data.dtype

    def scaled(self, x: Array, visible: Array) -> Array:
        """Scores or weights [..., k, g, t, s], times their tokens' scales."""
        if self.scale is None:
            return x
        return x * jnp.where(visible, self.scale[..., None, :, :], 0)


def _hiding(tokens: Array, used: Array) -> Array:
    """A weight of zero would not hide a NaN."""
    return tokens if tokens.dtype == jnp.int8 else jnp.where(used, tokens, 0)


# The scores of unused keys are dropped, so only derivatives need a copy without them. XLA
# removes the first form's mask, which is there so that `vmap` lays out both forms alike.
_hiding_from_derivatives = differentiable_like(
    lambda query, keys, used: (query, _hiding(keys, used | True)),
    lambda query, keys, used: (query, _hiding(keys, used)),
)


def _window(x: Array, start: Array, count: int, axis: int) -> Array:
    """A slice of `axis`, unless that is one to be broadcast."""
    return x if x.shape[axis] == 1 else lax.dynamic_slice_in_dim(x, start, count, x.ndim + axis)


def _tile_starts(size: int, tile: int) -> tuple[Array, Array]:
    """Where each tile's new items start, and where it does: the last overlaps its neighbour."""
    fresh = jnp.arange(0, size, tile, dtype=jnp.int32)
    return fresh, jnp.minimum(fresh, size - tile)


def _join_tiles(tiles: Array, size: int, axis: int) -> Array:
    """Undoes the tiling of `axis`, which counts from the end."""
    tiles = jnp.moveaxis(tiles, axis, 1)
    whole = tiles[:-1].reshape((len(tiles) - 1) * tiles.shape[1], *tiles.shape[2:])
    return jnp.moveaxis(jnp.concatenate([whole, tiles[-1, len(whole) - size :]]), 0, axis)


@dataclasses.dataclass(frozen=True)
class _Problem:
    query: Array
    keys: _Tokens
    values: _Tokens
    bias: Array | None
    mask: Array | None
    indices: Array | None
    low: Array  # [..., t]. Each query sees the keys in [low, high).
    high: Array
    scale: float
    softcap: float | None

    @property
    def candidates(self) -> int:
        """How many keys each query considers."""
        return self.keys.heads_and_count[1] if self.indices is None else self.indices.shape[-1]

    def queries(self, start: Array, count: int) -> "_Problem":
        """The same problem for fewer queries."""
        axes = {"query": -3, "bias": -2, "mask": -2, "indices": -2, "low": -1, "high": -1}
        present = {name: x for name in axes if (x := getattr(self, name)) is not None}
        sliced = {name: _window(x, start, count, axes[name]) for name, x in present.items()}
        return dataclasses.replace(self, **sliced)  # type: ignore[arg-type]

    def solve(self) -> tuple[Array, Array]:
        """The output [..., t, n, e] and the log-sum-exp [..., t, n]."""
        score_bytes = 4 * math.prod(self.query.shape[:-1])
        value_bytes = self.values.data.nbytes // max(self.values.heads_and_count[1], 1)
        large = max(_ACCELERATOR_TILE_BYTES // max(score_bytes, value_bytes, 1), _KEY_TILE)
        large = 2 ** int(math.log2(large))
        return products.with_size(
            self._solve_in_tiles,
            cpu=min(self.candidates, _KEY_TILE),
            accelerator=min(self.candidates, large if self.indices is None else _KEY_TILE),
        )

    def _solve_in_tiles(self, tile: int) -> tuple[Array, Array]:
        *rows, count, heads, width = self.query.shape
        kv_heads = self.keys.heads_and_count[0]
        dtype = checks.sum_dtype(self.query, self.keys.data, self.values.data)
        query = self.query.reshape(*rows, count, kv_heads, heads // kv_heads, width)
        query = jnp.moveaxis(query.astype(dtype), -4, -2)

        @jax.checkpoint
        def step(softmax: _Softmax, starts: tuple[Array, Array]) -> tuple[_Softmax, None]:
            def include(softmax: _Softmax) -> _Softmax:
                return self._include(softmax, query, *starts, tile)

            if self.indices is not None or tile == self.candidates:
                return include(softmax), None
            needed = jnp.maximum(self.low, starts[0]) < jnp.minimum(self.high, starts[1] + tile)
            return lax.cond(needed.any(), include, lambda softmax: softmax, softmax), None

        zeros = sharding.varying_like(jnp.zeros(query.shape[:-1], dtype), query)
        weighted = jnp.broadcast_to(zeros[..., None], (*zeros.shape, self.values.data.shape[-1]))
        softmax = _Softmax(zeros - jnp.inf, zeros, weighted)
        if tile:
            softmax, _ = lax.scan(step, softmax, _tile_starts(self.candidates, tile))
        out, residual = softmax.finish()
        out = jnp.moveaxis(out, -2, -4).reshape(*rows, count, heads, out.shape[-1])
        return out, jnp.moveaxis(residual, -1, -3).reshape(*rows, count, heads)

    def _include(
        self, softmax: _Softmax, query: Array, fresh: Array, start: Array, tile: int
    ) -> _Softmax:
        """Adds one tile of candidates, for the `query` [..., k, g, t, d]."""
        narrow = products.is_narrow(self.query.dtype)
        slots = start + jnp.arange(tile, dtype=jnp.int32)
        positions = slots if self.indices is None else _window(self.indices, start, tile, -1)
        visible = (positions >= self.low[..., None]) & (positions < self.high[..., None])
        visible &= slots >= fresh
        if self.indices is None:
            tokens, used = "sd", visible.any(axis=-2)[..., None, :, None]
            keys, values = self.keys.run(start, tile), self.values.run(start, tile)
        else:
            tokens, used = "tsd", visible[..., None, :, :, None]
            keys, values = self.keys.at(positions), self.values.at(positions)
        visible = visible[..., None, None, :, :]

        def dots(query: Array, dtype: DTypeLike) -> Array:
            factors = _hiding_from_derivatives(query, keys.data.astype(query.dtype), used)
            return products.einsum(f"...gtd,...{tokens}->...gts", *factors, (dtype, keys.dtype))

        def weigh(weights: Array) -> Array:
            return products.einsum(
                f"...gts,...{tokens}->...gtd",
                values.scaled(weights, visible),
                _hiding(values.data, used).astype(weights.dtype),
                (weights.dtype, values.dtype),
                parts=2 if narrow else None,  # Plenty for a 16-bit result.
            )

        def per_score(x: Array) -> Array:
            """The entries of a bias or mask, to broadcast against the scores."""
            if self.indices is None or x.shape[-1] == 1:
                x = _window(x, start, tile, -1)
            else:
                x = lax.expand_dims(x, range(positions.ndim + 1 - x.ndim))
                x = jnp.take_along_axis(x, positions[..., None, :, :], -1, mode="clip")
            heads = (1, 1) if x.shape[-3] == 1 else query.shape[-4:-2]
            return x.reshape(*x.shape[:-3], *heads, *x.shape[-2:])

        if narrow:  # Scaled first, the query would no longer fit 16 bits.
            scores = dots(query, self.query.dtype) * self.scale
        else:
            scores = dots(query * self.scale, query.dtype)
        scores = keys.scaled(scores, visible)
        if self.softcap is not None:
            scores = self.softcap * jnp.tanh(scores / self.softcap)
        if self.bias is not None:
            bias = per_score(self.bias).astype(scores.dtype)
            scores += bias
            visible &= bias != -jnp.inf
        if self.mask is not None:
            visible &= per_score(self.mask)
        return softmax.including(jnp.where(visible, scores, -jnp.inf), weigh)


def visible_range(
    queries: int,
    keys: int,
    query_lengths: Array | None,
    key_lengths: Array | None,
    left: int | None,
    right: int | None,
) -> tuple[Array, Array]:
    """The keys [low, high) that lengths and the window leave each query; both are [..., t]."""
    query_length, key_length = (
        jnp.full(1, size, jnp.int32) if lengths is None else lengths.clip(0, size)[..., None]
        for size, lengths in ((queries, query_lengths), (keys, key_lengths))
    )
    steps = jnp.arange(queries, dtype=jnp.int32)
    lined_up = key_lengths is None and queries == keys
    position = steps + (0 if lined_up else jnp.maximum(key_length - query_length, 0))
    low = jnp.zeros_like(position) if left is None else jnp.maximum(position - left, 0)
    high = key_length
    if right is not None:
        high = position + 1 + jnp.minimum(right, key_length - position - 1)
    return low, jnp.where(steps < query_length, high, 0)


def reference(
    query: Array,
    key: Array | None,
    value: Array | None,
    cached_key: Array,
    cached_value: Array,
    key_scale: Array | None,
    value_scale: Array | None,
    bias: Array | None,
    mask: Array | None,
    query_seq_lengths: Array | None,
    key_value_seq_lengths: Array | None,
    overflowed: Array | None,
    kv_indices: Array | None,
    scale: float,
    softcap: float | None,
    left: int | None,
    right: int | None,
    residual: bool,
) -> Array | tuple[Array, Array]:
    if key is not None and value is not None:
        keys, values = _Tokens(key, False), _Tokens(value, False)
    else:
        keys, values = (
            _Tokens(cached_key, True, key_scale),
            _Tokens(cached_value, True, value_scale),
        )
    count, capacity = query.shape[-3], keys.heads_and_count[1]
    low, high = visible_range(
        count, capacity, query_seq_lengths, key_value_seq_lengths, left, right
    )
    # Padding must not reach the keys' gradients either.
    query = jnp.where((low < high)[..., None, None], query, 0)
    indices = kv_indices if capacity else None
    problem = _Problem(query, keys, values, bias, mask, indices, low, high, scale, softcap)

    tile = _QUERY_TILE if indices is None else _SPARSE_QUERY_TILE
    if count <= tile:
        out, log_total = problem.solve()
    else:
        solve_tile = jax.checkpoint(lambda start: problem.queries(start, tile).solve())
        out, log_total = lax.map(solve_tile, _tile_starts(count, tile)[1])
        out, log_total = _join_tiles(out, count, -3), _join_tiles(log_total, count, -2)
    if overflowed is not None:
        soundness = jnp.where(overflowed, jnp.nan, 1)[..., None, None]
        out, log_total = out * soundness[..., None], log_total * soundness
    out = out.astype(query.dtype)
    return (out, log_total) if residual else out
