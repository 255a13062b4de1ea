"""The selective state-space model in plain JAX: token by token, and a chunk at a time.

Heads are split as [g, e], so that the e heads of a group share B and C without a copy.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxops._core import checks
from jaxops._core.rows import where
from jaxops._ops import chunks, products
from jaxops._ops.sequences import Sequences, Stepped, grouped

_CHUNK = 64


class _Tokens(NamedTuple):
    x: Array  # [r, t, g, e, p]
    delta: Array  # [r, t, g, e, p or 1]; zero for padding, which then changes no state.
    B: Array  # [r, t, g, n]
    C: Array


class _Dtypes(NamedTuple):
    x: DTypeLike
    B: DTypeLike
    C: DTypeLike


def _token_step(A: Array, keep_states: bool, state: Array, tokens: _Tokens) -> Stepped:
    x, delta, B, C = (value[:, 0] for value in tokens)
    state = jnp.exp(delta[..., None] * A) * state + (delta * x)[..., None] * B[:, :, None, None]
    # Written as a product and a sum, this takes XLA's CPU backend 40 times as long.
    y = products.einsum("rgepn,rgn->rgep", state, C)
    return state, (y[:, None], state[:, None] if keep_states else None)


def _chunk_step(A: Array, given: _Dtypes, state: Array, tokens: _Tokens) -> Stepped:
    """Each product has x, B or C as it was given for a factor, and so is as narrow as they are."""
    x, B, C = jnp.moveaxis(tokens.x, 1, 3), tokens.B, tokens.C
    delta, size = jnp.moveaxis(tokens.delta[..., 0], 1, -1), B.shape[1]
    between, from_start = chunks.decays(delta * A[..., 0], given.x)
    # x takes an exact factor of a huge step, which could overflow before it met a small x.
    moved = jnp.where(abs(delta) > 2.0**64, 2.0**64, jnp.ones_like(delta))
    x, delta = x * moved[..., None], delta / moved
    shares = between * delta[..., None, :]  # Of token j's x, in the state at token i.

    matches = products.einsum("rgin,rjgn->rgij", C.swapaxes(1, 2), B, (given.C, given.B))
    causal = jnp.tri(size, dtype=bool)
    y = chunks.causal_product(jnp.where(causal, matches[:, :, None] * shares, 0), x, given.x)
    y += chunks.times("rgepn,rign->rgepi", state, C, given.C).mT * from_start[..., None]
    added = chunks.times("rgepj,rjgn->rgepn", x.mT * shares[..., -1:, :], B, given.B)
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

    x, delta = real(x), real(dt)
    if dt_bias is not None:
        delta += dt_bias.astype(dtype)
    if dt_softplus:
        delta = jax.nn.softplus(delta)
    delta = jnp.clip(delta, dt_min, dt_max)

    tokens = _Tokens(
        grouped(x, 2, groups), grouped(delta, 2, groups), B.astype(dtype), C.astype(dtype)
    )
    A, size = grouped(A.astype(dtype), 0, groups), chunks.size(sequences, chunk_size or _CHUNK)
    if size == 1:
        step = functools.partial(_token_step, A, sequences.accepted is not None)
    else:
        step = functools.partial(_chunk_step, A, given)
    y, state = sequences.recur(step, state, tokens, size, groups, dtype)

    y = real(y)
    if D is not None:
        y += D.astype(dtype) * x
    if z is not None:
        y *= jax.nn.silu(real(z))
    return y, state
