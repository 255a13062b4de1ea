"""Attention in plain JAX: an online softmax over tiles, so memory is linear in the sequence.

Both loops have static lengths and rematerialised bodies, which makes that true of gradients too.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import min_dim
from jax.typing import DTypeLike

from jaxops._core import checks, export, sharding
from jaxops._core.derivatives import differentiable_like
from jaxops._core.rows import for_each, largest
from jaxops._ops import attention_settings, products
from jaxops._ops.kv_storage import values_of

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

    def finish(self, sinks: Array | None) -> tuple[Array, Array]:
        """The output and the log-sum-exp. `sinks` are one more score each, with no value."""
        has_keys = (self.total != 0)[..., None]
        if sinks is not None:
            self = self.including(sinks[..., None], lambda _: jnp.zeros((), sinks.dtype))
        total = jnp.where(self.total == 0, 1, self.total)
        return jnp.where(has_keys, self.weighted / total[..., None], 0), self.peak + jnp.log(total)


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

    @property
    def bytes_per_token(self) -> int:
        sizes = *self.data.shape[:-3], self.heads_and_count[0], self.data.shape[-1]
        return math.prod(sizes) * self.data.dtype.itemsize

    def run(self, start: Array, count: int) -> "Tile":
        """The tokens from `start`, which all queries share."""
        if not self.head_major:
            return Tile(_window(self.data, start, count, -3).swapaxes(-3, -2), None)
        scale = None if self.scale is None else _window(self.scale, start, count, -1)[..., None, :]
        return Tile(values_of(_window(self.data, start, count, -2)), scale)

    def at(self, indices: Array) -> "Tile":
        """Each query's own tokens, for indices [..., t, s]."""
        take = jax.vmap(lambda x, i: x.at[i].get(mode="clip"), (0 if self.head_major else 1, None))
        take = for_each(take, indices.ndim - 2)
        scale = None if self.scale is None else take(self.scale, indices)
        return Tile(values_of(take(self.data, indices)), scale)


class Tile(NamedTuple):
    """Some keys or values. The scales of int8 apply outside the products, which so stay narrow."""

    data: Array  # [..., k, s, d], or [..., k, t, s, d].
    scale: Array | None  # [..., k, 1 or t, s].
    exists: Array | None = None  # [..., s], where some may not.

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


# The scores of unused queries and keys are dropped, so only derivatives need copies without them.
# XLA removes the first form's masks, which are there so that `vmap` lays out both forms alike.
_hiding_from_derivatives = differentiable_like(
    lambda query, keys, sees, used: (_hiding(query, sees | True), _hiding(keys, used | True)),
    lambda query, keys, sees, used: (_hiding(query, sees), _hiding(keys, used)),
)


def _window(x: Array, start: Array, count: int, axis: int) -> Array:
    """A slice of `axis`, unless that is one to be broadcast."""
    return x if x.shape[axis] == 1 else lax.dynamic_slice_in_dim(x, start, count, x.ndim + axis)


def _tile_starts(size: int, most: int) -> tuple[Array, Array]:
    """Where each tile's new items start, and where it does: the last overlaps its neighbour."""
    fresh = jnp.arange(export.positive((size + most - 1) // most), dtype=jnp.int32) * most
    return fresh, jnp.minimum(fresh, size - min_dim(size, most))


def _join_tiles(tiles: Array, size: int, most: int, axis: int) -> Array:
    """Undoes the tiling of `axis`, which counts from the end."""
    items = jnp.arange(size, dtype=jnp.int32)
    tile, starts = items // most, _tile_starts(size, most)[1]
    return jnp.moveaxis(jnp.moveaxis(tiles, axis, 1)[tile, items - starts[tile]], 0, axis)


@dataclasses.dataclass(frozen=True)
class Problem:
    """Queries [..., t, n, d], and the tokens that they attend to."""

    query: Array
    keys: Any  # `_Tokens`, or without `indices` anything that has their other methods.
    values: Any
    low: Array  # [..., t]. Each query sees the keys in [low, high).
    high: Array
    position: Array
    is_real: Array
    scale: float | Array
    softcap: float | None
    alibi_slopes: Array | None
    sinks: Array | None
    bias: Array | None = None
    mask: Array | None = None
    indices: Array | None = None
    query_ids: Array | None = None  # [..., t], with `key_ids` [..., s].
    key_ids: Array | None = None
    may_be_idle: bool = False  # It is worth asking whether any query sees a key.

    @property
    def candidates(self) -> int:
        """How many keys each query considers."""
        return self.keys.heads_and_count[1] if self.indices is None else self.indices.shape[-1]

    def queries(self, start: Array, count: int) -> "Problem":
        """The same problem for fewer queries."""
        axes = {"query": -3, "bias": -2, "mask": -2, "indices": -2}
        axes |= dict.fromkeys(("low", "high", "position", "is_real", "query_ids"), -1)
        present = {name: x for name in axes if (x := getattr(self, name)) is not None}
        sliced = {name: _window(x, start, count, axes[name]) for name, x in present.items()}
        return dataclasses.replace(self, **sliced)  # type: ignore[arg-type]

    def solve(self) -> tuple[Array, Array]:
        """The output [..., t, n, e] and the log-sum-exp [..., t, n]."""
        sizes = 4 * math.prod(self.query.shape[:-1]), self.values.bytes_per_token
        # Whole tiles are skipped, so segments take smaller ones.
        small = large = _KEY_TILE if self.query_ids is None else _QUERY_TILE
        if self.indices is None and not export.is_symbolic(*sizes):
            large = 2 ** int(math.log2(max(_ACCELERATOR_TILE_BYTES // max(*sizes, 1), small)))
        if export.at_most(self.candidates, small):
            large = small
        return products.with_size(self._solve_in_tiles, cpu=small, accelerator=large)

    def _solve_in_tiles(self, most: int) -> tuple[Array, Array]:
        tile = min_dim(self.candidates, most)
        *rows, count, heads, width = self.query.shape
        kv_heads = self.keys.heads_and_count[0]
        dtype = checks.sum_dtype(self.query, self.keys.data, self.values.data)
        query = self.query.reshape(*rows, count, kv_heads, heads // kv_heads, width)
        query = jnp.moveaxis(query.astype(dtype), -4, -2)

        @jax.checkpoint
        def step(softmax: _Softmax, starts: tuple[Array, Array]) -> tuple[_Softmax, None]:
            def include(softmax: _Softmax) -> _Softmax:
                return self._include(softmax, query, *starts, tile)

            if self.indices is not None or (tile == self.candidates and not self.may_be_idle):
                return include(softmax), None
            needed = jnp.maximum(self.low, starts[0]) < jnp.minimum(self.high, starts[1] + tile)
            if self.query_ids is not None:
                needed = self._visible(*starts, tile)[1]
            return lax.cond(largest(needed), include, lambda softmax: softmax, softmax), None

        zeros = sharding.varying_like(jnp.zeros(query.shape[:-1], dtype), query)
        weighted = jnp.broadcast_to(zeros[..., None], (*zeros.shape, self.values.data.shape[-1]))
        softmax = _Softmax(zeros - jnp.inf, zeros, weighted)
        if tile != 0:
            softmax, _ = lax.scan(step, softmax, _tile_starts(self.candidates, most))
        sinks = self.sinks
        if sinks is not None:
            sinks = sinks.reshape(*query.shape[-4:-2], 1).astype(dtype)
            sinks = jnp.where(self.is_real[..., None, None, :], sinks, -jnp.inf)
        out, residual = softmax.finish(sinks)
        out = jnp.moveaxis(out, -2, -4).reshape(*rows, count, heads, out.shape[-1])
        return out, jnp.moveaxis(residual, -1, -3).reshape(*rows, count, heads)

    def _visible(self, fresh: Array, start: Array, tile: int) -> tuple[Array, Array]:
        """The positions of a tile of candidates, and which of them each query sees [..., t, s]."""
        slots = start + jnp.arange(tile, dtype=jnp.int32)
        positions = slots if self.indices is None else _window(self.indices, start, tile, -1)
        visible = (positions >= self.low[..., None]) & (positions < self.high[..., None])
        if self.query_ids is not None and self.key_ids is not None:
            ids = self._of_keys(self.key_ids[..., None, None, :], positions, start)[..., 0, :, :]
            visible &= ids == self.query_ids[..., None]
        return positions, visible & (slots >= fresh)

    def _of_keys(self, x: Array, positions: Array, start: Array) -> Array:
        """A tile's part of `x`, which broadcasts to [..., n, t, s]."""
        if self.indices is None or x.shape[-1] == 1:
            return _window(x, start, positions.shape[-1], -1)
        x = lax.expand_dims(x, range(positions.ndim + 1 - x.ndim))
        return jnp.take_along_axis(x, positions[..., None, :, :], -1, mode="clip")

    def _include(
        self, softmax: _Softmax, query: Array, fresh: Array, start: Array, tile: int
    ) -> _Softmax:
        """Adds one tile of candidates, for the `query` [..., k, g, t, d]."""
        narrow = products.is_narrow(self.query.dtype)
        positions, visible = self._visible(fresh, start, tile)
        if self.indices is None:
            keys, values = self.keys.run(start, tile), self.values.run(start, tile)
            if keys.exists is not None:
                visible &= keys.exists[..., None, :]
        else:
            keys, values = self.keys.at(positions), self.values.at(positions)

        def per_score(x: Array) -> Array:
            """The entries of a bias or mask, to broadcast against the scores."""
            x = self._of_keys(x, positions, start)
            heads = (1, 1) if x.shape[-3] == 1 else query.shape[-4:-2]
            return x.reshape(*x.shape[:-3], *heads, *x.shape[-2:])

        visible = visible[..., None, None, :, :]
        bias = None if self.bias is None else per_score(self.bias).astype(query.dtype)
        if bias is not None:
            visible &= bias != -jnp.inf
        if self.mask is not None:
            visible &= per_score(self.mask)
        tokens, others = ("sd", (-3, -2)) if self.indices is None else ("tsd", (-3,))
        sees, used = visible.any(-1, keepdims=True), visible.any(others)[..., None]

        def dots(scale: Any, dtype: DTypeLike) -> Array:
            left, right = _hiding_from_derivatives(query, keys.data.astype(query.dtype), sees, used)
            subscripts = f"...gtd,...{tokens}->...gts"
            return products.einsum(subscripts, left * scale, right, (dtype, keys.dtype))

        def weigh(weights: Array) -> Array:
            return products.einsum(
                f"...gts,...{tokens}->...gtd",
                values.scaled(weights, visible),
                _hiding(values.data, used).astype(weights.dtype),
                (weights.dtype, values.dtype),
                parts=2 if narrow else None,  # Plenty for a 16-bit result.
            )

        if narrow:  # Scaled first, the query would no longer fit 16 bits.
            scores = jnp.where(visible, dots(1, self.query.dtype), 0) * self.scale
        else:
            scores = dots(self.scale, query.dtype)
        scores = keys.scaled(scores, visible)
        if self.softcap is not None:
            scores = self.softcap * jnp.tanh(scores / self.softcap)
        if self.alibi_slopes is not None:
            distances = abs(self.position[..., None] - positions)[..., None, None, :, :]
            slopes = self.alibi_slopes.reshape(*query.shape[-4:-2], 1, 1).astype(scores.dtype)
            scores -= slopes * distances.astype(scores.dtype)
        if bias is not None:
            scores += bias
        return softmax.including(jnp.where(visible, scores, -jnp.inf), weigh)


def _ranges(
    queries: int,
    keys: int,
    query_lengths: Array | None,
    key_lengths: Array | None,
    left: Array | int | None,
    right: Array | int | None,
) -> dict[str, Any]:
    """What lengths and the window make of each query, as the fields [..., t] of a `Problem`."""
    query_length, key_length = (
        jnp.full(1, size, jnp.int32) if lengths is None else lengths.clip(0, size)[..., None]
        for size, lengths in ((queries, query_lengths), (keys, key_lengths))
    )
    steps = jnp.arange(queries, dtype=jnp.int32)
    lined_up = key_lengths is None and jnp.equal(queries, keys)  # The sizes may be symbolic.
    position = steps + jnp.where(lined_up, 0, jnp.maximum(key_length - query_length, 0))
    low = jnp.zeros_like(position) if left is None else jnp.maximum(position - left, 0)
    high = key_length
    if right is not None:
        high = position + 1 + jnp.minimum(right, key_length - position - 1)
    is_real = steps < query_length
    return {
        "low": low,
        "high": jnp.where(is_real, high, 0),
        "position": position,
        "is_real": is_real,
    }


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
    query_segment_ids: Array | None,
    key_segment_ids: Array | None,
    traced_left: Array | None,
    traced_right: Array | None,
    left: int | None,
    right: int | None,
    residual: bool,
    **scores: Any,
) -> Array | tuple[Array, Array]:
    if key is not None and value is not None:
        keys, values = _Tokens(key, False), _Tokens(value, False)
    else:
        keys = _Tokens(cached_key, True, key_scale)
        values = _Tokens(cached_value, True, value_scale)
    count, capacity = query.shape[-3], keys.heads_and_count[1]
    window = map(attention_settings.reach, (left, right), (traced_left, traced_right))
    ranges = _ranges(count, capacity, query_seq_lengths, key_value_seq_lengths, *window)
    problem = Problem(
        # Padding must not reach the keys' gradients either.
        query=jnp.where((ranges["low"] < ranges["high"])[..., None, None], query, 0),
        keys=keys,
        values=values,
        **ranges,
        **attention_settings.for_reference(**scores),
        bias=bias,
        mask=mask,
        indices=None if capacity == 0 else kv_indices,
        query_ids=query_segment_ids,
        key_ids=key_segment_ids,
    )

    most = _QUERY_TILE if problem.indices is None else _SPARSE_QUERY_TILE
    if export.at_most(count, most):
        out, log_total = problem.solve()
    else:
        tile = min_dim(count, most)
        solve_tile = jax.checkpoint(lambda start: problem.queries(start, tile).solve())
        out, log_total = lax.map(solve_tile, _tile_starts(count, most)[1])
        out, log_total = _join_tiles(out, count, most, -3), _join_tiles(log_total, count, most, -2)
    if overflowed is not None:
        soundness = jnp.where(overflowed, jnp.nan, 1)[..., None, None]
        out, log_total = out * soundness[..., None], log_total * soundness
    out = out.astype(query.dtype)
    return (out, log_total) if residual else out
