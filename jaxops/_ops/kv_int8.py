"""How a cache holds keys and values in int8: turned, and then rounded on one scale each.

Real models have a few channels that are hundreds of times the others, and a scale that fitted those
would round the others away. Turning a vector spreads each channel over all. Queries are turned too,
which leaves the scores as they were, and results are turned back.

Turning also spreads the rounding error, even to a channel that keys leave empty and where a query
may therefore be huge. So the cache notes which channels its keys use, and queries keep to those.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._core import checks
from jaxops._ops.linear import linear

# Below this, 127 / magnitude could overflow, so the vector is stored as zeros.
_SMALLEST_MAGNITUDE = 1e-30
_NEGLIGIBLE = 2.0**-16  # Of a key's largest channel.


@functools.cache
def _rotation(size: int) -> np.ndarray:
    """An orthogonal matrix with entries of about one size: Hadamard's, by cosines for the rest."""
    odd = size // (size & -size)
    centres = np.arange(odd) + 0.5
    matrix = np.cos(np.pi / odd * np.outer(centres, centres)) * math.sqrt(2 / odd)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / math.sqrt(2)
    # Without scattered signs, an offset that all channels share would gather in one.
    scattered = np.arange(size, dtype=np.uint32) ** 3 * np.uint32(0x9E3779B1) >> np.uint32(31)
    return np.where(scattered, -matrix, matrix).astype(np.float32)


def turned(x: Array, implementation: str | None = None, *, back: bool = False) -> Array:
    """Each vector of `x` in the cache's basis, or `back` from it; in float32 at least."""
    x = x.astype(checks.sum_dtype(x))
    if x.size == 0:
        return x
    matrix = _rotation(x.shape[-1])
    return linear(x, matrix.T if back else matrix, exact=True, implementation=implementation)


def attended(attend: Callable[..., Any], query: Array, implementation: str | None) -> Any:
    """`attend(query=query)` on a cache of int8, with the output in the query's basis and dtype."""
    results = attend(query=turned(query, implementation))
    out, *residual = results if isinstance(results, tuple) else (results,)
    out = turned(out, implementation, back=True).astype(query.dtype)
    return (out, *residual) if residual else out


@jax.jit
def used_channels(key: Array, lengths: Array | None) -> Array:
    """bool [..., K, D]: where any real token of `key` [..., T, K, D] is more than negligible."""
    size = jnp.abs(key.astype(checks.sum_dtype(key)))
    used = ~(size <= _NEGLIGIBLE * size.max(axis=-1, keepdims=True, initial=0))
    if lengths is not None:
        used &= (jnp.arange(key.shape[-3]) < lengths[..., None])[..., None, None]
    return used.any(axis=-3)


@jax.jit
def within(query: Array, channels: Array) -> Array:
    """`query` [..., T, N, D] with zeros outside its KV head's `channels` [..., K, D]."""
    *rows, kv_heads, size = channels.shape
    group = query.shape[-2] // kv_heads
    each = jnp.broadcast_to(channels[..., None, :], (*rows, kv_heads, group, size))
    return query * each.reshape(*rows, kv_heads * group, size)[..., None, :, :]


def rounded(x: Array) -> tuple[Array, Array]:
    """int8 codes, and one scale for each vector. The scale carries any NaN or infinity."""
    x = lax.stop_gradient(x).astype(jnp.float32)
    magnitude = jnp.max(jnp.abs(x), axis=-1, initial=0)
    magnitude = jnp.where(jnp.isnan(x).any(axis=-1), jnp.nan, magnitude)
    usable = ((magnitude > _SMALLEST_MAGNITUDE) & (magnitude < jnp.inf))[..., None]
    codes = jnp.where(usable, jnp.round(x * (127 / magnitude)[..., None]), 0)
    return codes.astype(jnp.int8), magnitude * np.float32(1 / 127)
