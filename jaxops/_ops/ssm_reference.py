"""The selective state-space model in plain JAX: token by token, and a chunk at a time.

Heads are split as [g, e], so that the e heads of a group share B and C without a copy.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import checks
from jaxops._ops.sequences import Sequences, where

_DEFAULT_CHUNK = 64
_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)
_Stepped = tuple[Array, tuple[Array, Array | None]]  # The state; y, and the state if it is kept.


class _Tokens(NamedTuple):
    x: Array  # [r, t, g, e, p]
    delta: Array  # [r, t, g, e, p or 1]; zero for padding, which then changes no state.
    B: Array  # [r, t, g, n]
    C: Array


def _token_step(A: Array, keep_states: bool, state: Array, tokens: _Tokens) -> _Stepped:
    x, delta, B, C = (value[:, 0] for value in tokens)
    state = jnp.exp(delta[..., None] * A) * state + (delta * x)[..., None] * B[:, :, None, None]
    y = _einsum("rgepn,rgn->rgep", state, C)
    return state, (y[:, None], state[:, None] if keep_states else None)


def _causal_product(lower: Array, inputs: Array) -> Array:
    """`lower @ inputs`, where the triangle's zeros must not carry a NaN to earlier tokens."""
    finite, size = jnp.isfinite(inputs), inputs.shape[-2]
    token = jnp.arange(size, dtype=jnp.int32)[:, None]
    first_bad = jnp.min(jnp.where(finite, size, token), axis=-2, keepdims=True)
    product = _einsum("...ij,...jp->...ip", lower, jnp.where(finite, inputs, 0))
    return jnp.where(token < first_bad, product, jnp.nan)


def _chunk_step(A: Array, state: Array, tokens: _Tokens) -> _Stepped:
    x, delta, B, C = tokens
    # The floor keeps -inf from meeting the zeros of the masks below.
    log_decay = jnp.maximum(jnp.moveaxis(delta[..., 0] * A[..., 0, 0], 1, -1), -1e30)
    causal = jnp.tri(x.shape[1], dtype=bool)
    up_to = jnp.where(causal, log_decay[..., None, :], 0)
    # Each span (j, i] is summed by itself: a difference of running sums would cancel.
    spans = _einsum("rgeik,kj->rgeij", up_to, jnp.tri(x.shape[1], k=-1, dtype=x.dtype))
    between = jnp.exp(spans)
    from_start = jnp.exp(up_to.sum(-1))

    inputs = jnp.moveaxis(delta * x, 1, 3)
    scores = jnp.where(causal, _einsum("rign,rjgn->rgij", C, B)[:, :, None] * between, 0)
    y = jnp.moveaxis(_causal_product(scores, inputs), 3, 1)
    y += _einsum("rign,rgepn->rigep", C, state) * jnp.moveaxis(from_start, -1, 1)[..., None]
    added = _einsum("rgejp,rjgn->rgepn", inputs * between[..., -1, :, None], B)
    return from_start[..., -1, None, None] * state + added, (y, None)


def scan(
    sequences: Sequences,
    x: Array,
    dt: Array,
    B: Array,
    C: Array,
    z: Array | None,
    state: Array,
    A: Array,
    D: Array | None,
    dt_bias: Array | None,
    dt_softplus: bool,
    dt_min: float | None,
    dt_max: float | None,
    chunk_size: int | None = 1,
) -> tuple[Array, Array]:
    dtype = checks.sum_dtype(x, state)
    groups = B.shape[2]

    def real(values: Array) -> Array:
        """Padding may hold NaN, which must reach no gradient either."""
        return where(sequences.real, values.astype(dtype))

    def grouped(values: Array, axis: int) -> Array:
        before, (heads, *after) = values.shape[:axis], values.shape[axis:]
        return values.astype(dtype).reshape(*before, groups, heads // groups, *after)

    x, delta = real(x), real(dt)
    if dt_bias is not None:
        delta += dt_bias.astype(dtype)
    if dt_softplus:
        delta = jax.nn.softplus(delta)
    delta = jnp.clip(delta, dt_min, dt_max)

    tokens = _Tokens(grouped(x, 2), grouped(delta, 2), B.astype(dtype), C.astype(dtype))
    # Every packed sequence rounds up to a whole chunk, so short ones get short chunks.
    mean_length = -(-sequences.real.size // sequences.count)
    size = min(chunk_size or _DEFAULT_CHUNK, mean_length)
    if size == 1:
        step = functools.partial(_token_step, grouped(A, 0), sequences.accepted is not None)
    else:
        step = functools.partial(_chunk_step, grouped(A, 0))
    last, (y, each) = sequences.scan(step, grouped(sequences.read(state), 1), tokens, size)

    y = real(y.reshape(x.shape))
    if D is not None:
        y += D.astype(dtype) * x
    if z is not None:
        y *= jax.nn.silu(real(z))
    if each is None:
        return y, sequences.write(state, lax.collapse(last, 1, 3))
    return y, sequences.write_each_token(state, lax.collapse(each, 2, 4))
