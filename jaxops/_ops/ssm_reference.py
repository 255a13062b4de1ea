"""The selective state-space model in plain JAX: token by token, and a chunk at a time.

Heads are split as [g, e], so that the e heads of a group share B and C without a copy.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core import checks
from jaxops._core.export import positive
from jaxops._core.rows import where
from jaxops._ops import products
from jaxops._ops.sequences import Sequences

_DEFAULT_CHUNK = 64
_Stepped = tuple[Array, tuple[Array, Array | None]]  # The state; y, and the state if it is kept.


class _Tokens(NamedTuple):
    x: Array  # [r, t, g, e, p]
    delta: Array  # [r, t, g, e, p or 1]; zero for padding, which then changes no state.
    B: Array  # [r, t, g, n]
    C: Array


class _Dtypes(NamedTuple):
    x: DTypeLike
    B: DTypeLike
    C: DTypeLike


def _token_step(A: Array, keep_states: bool, state: Array, tokens: _Tokens) -> _Stepped:
    x, delta, B, C = (value[:, 0] for value in tokens)
    state = jnp.exp(delta[..., None] * A) * state + (delta * x)[..., None] * B[:, :, None, None]
    y = jnp.sum(state * C[:, :, None, None], axis=-1)
    return state, (y[:, None], state[:, None] if keep_states else None)


def _times(subscripts: str, a: Array, b: Array, dtype_of_b: DTypeLike) -> Array:
    return products.einsum(subscripts, a, b, (a.dtype, dtype_of_b), any_range=True)


def _causal_product(lower: Array, x: Array, dtype_of_x: DTypeLike) -> Array:
    """`lower @ x`, where the triangle's zeros must not carry a NaN to earlier tokens."""
    finite, size = jnp.isfinite(x), x.shape[-2]
    token = jnp.arange(size, dtype=jnp.int32)[:, None]
    first_bad = jnp.min(jnp.where(finite, size, token), axis=-2, keepdims=True)
    product = _times("...ij,...jp->...ip", lower, jnp.where(finite, x, 0), dtype_of_x)
    return jnp.where(token < first_bad, product, jnp.nan)


def _chunk_step(A: Array, given: _Dtypes, state: Array, tokens: _Tokens) -> _Stepped:
    """Each product has x, B or C as it was given for a factor, and so is as narrow as they are."""
    x, B, C = jnp.moveaxis(tokens.x, 1, 3), tokens.B, tokens.C
    delta, size = jnp.moveaxis(tokens.delta[..., 0], 1, -1), B.shape[1]
    # The floor keeps -inf from meeting the zeros of the masks below.
    log_decay = jnp.maximum(delta * A[..., 0], -1e30)
    causal = jnp.tri(size, dtype=bool)
    up_to = jnp.where(causal, log_decay[..., None, :], 0)
    # Each span (j, i] is summed by itself: a difference of running sums would cancel.
    after = jnp.tri(size, k=-1, dtype=x.dtype)
    dtype_of_after = jnp.bfloat16 if products.is_narrow(given.x) else x.dtype
    spans = _times("rgeik,kj->rgeij", up_to, after, dtype_of_after)
    from_start = jnp.exp(up_to.sum(-1))
    # x takes an exact factor of a huge step, which could overflow before it met a small x.
    moved = jnp.where(abs(delta) > 2.0**64, 2.0**64, jnp.ones_like(delta))
    x, delta = x * moved[..., None], delta / moved
    shares = jnp.exp(spans) * delta[..., None, :]  # Of token j's x, in the state at token i.

    matches = products.einsum("rgin,rjgn->rgij", C.swapaxes(1, 2), B, (given.C, given.B))
    y = _causal_product(jnp.where(causal, matches[:, :, None] * shares, 0), x, given.x)
    y += _times("rgepn,rign->rgepi", state, C, given.C).mT * from_start[..., None]
    added = _times("rgepj,rjgn->rgepn", x.mT * shares[..., -1:, :], B, given.B)
    return from_start[..., -1, None, None] * state + added, (jnp.moveaxis(y, 3, 1), None)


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
    groups, given = B.shape[2], _Dtypes(x.dtype, B.dtype, C.dtype)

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
    mean_length = (sequences.real.size + sequences.count - 1) // sequences.count
    size = positive(jax.core.min_dim(chunk_size or _DEFAULT_CHUNK, mean_length))
    if size == 1:
        step = functools.partial(_token_step, grouped(A, 0), sequences.accepted is not None)
    else:
        step = functools.partial(_chunk_step, grouped(A, 0), given)
    last, (y, each) = sequences.scan(step, grouped(sequences.read(state), 1), tokens, size)

    y = real(y.reshape(x.shape))
    if D is not None:
        y += D.astype(dtype) * x
    if z is not None:
        y *= jax.nn.silu(real(z))
    if each is None:
        return y, sequences.write(state, lax.collapse(last, 1, 3))
    return y, sequences.write_each_token(state, lax.collapse(each, 2, 4))
