"""The gated delta rule in plain JAX: token by token, and a chunk at a time.

Value heads are split as [g, e], so that the e heads of a key head share q and k.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import checks
from jaxops._core.export import is_symbolic
from jaxops._core.rows import where
from jaxops._ops import chunks, products
from jaxops._ops.sequences import Sequences, Stepped, grouped

_CHUNK = 32
_product = functools.partial(products.einsum, "...ij,...jk->...ik")


class _Tokens(NamedTuple):
    """All zeros for padding, which then changes no state."""

    q: Array  # [r, t, g, n]
    k: Array
    v: Array  # [r, t, g, e, p]
    log_decay: Array  # [r, t, g, e]
    beta: Array


def _for_each_head(x: Array, state: Array) -> Array:
    """Repeats q or k [r, g, ...], since XLA would otherwise transpose the larger state."""
    return jnp.repeat(x[:, :, None], state.shape[2], axis=2)


def _token_step(keep_states: bool, state: Array, tokens: _Tokens) -> Stepped:
    """The specification. `state` is [r, g, e, n, p]."""
    q, k, v, log_decay, beta = (value[:, 0] for value in tokens)
    q, k = (_for_each_head(x, state)[..., None, :] for x in (q, k))
    decay = jnp.exp(log_decay)[..., None, None]
    update = beta[..., None, None] * (v[..., None, :] - decay * _product(k, state))
    state = decay * state + k.mT * update
    return state, (jnp.moveaxis(_product(q, state), 3, 1), state[:, None] if keep_states else None)


def _inverse(lower: Array) -> Array:
    """(I + lower)⁻¹ for a strict triangle, from the inverses of ever larger diagonal blocks.

    A series in the powers of `lower` takes as many products, but cancels when keys are alike.
    """
    size = lower.shape[-1]
    token = jnp.arange(size, dtype=jnp.int32)
    apart = token[:, None] ^ token
    inverse = jnp.where(apart == 0, 1, jnp.where(apart == 1, -lower, 0))
    most = _CHUNK if is_symbolic(size) else size
    for level in range(1, (most - 1).bit_length()):
        inverse -= _product(_product(inverse, jnp.where(apart >> level == 1, lower, 0)), inverse)
    return inverse


def _chunk_step(state: Array, tokens: _Tokens) -> Stepped:
    """A token's update depends on the earlier ones of its chunk: a triangular system."""
    q, k = tokens.q.swapaxes(1, 2), tokens.k.swapaxes(1, 2)
    v, log_decay, beta = (jnp.moveaxis(x, 1, 3) for x in tokens[2:])
    size, dtype = k.shape[2], v.dtype
    between, from_start = chunks.decays(log_decay, dtype)

    def from_state(x: Array) -> Array:
        return _product(_for_each_head(x, state), state) * from_start[..., None]

    def matches(x: Array) -> Array:
        return _product(x, k.mT)[:, :, None] * between

    lower = jnp.where(jnp.tri(size, k=-1, dtype=bool), beta[..., None] * matches(k), 0)
    # A NaN in the triangle would spread to earlier tokens, so it moves to the other side.
    finite = jnp.isfinite(lower)
    alone = where(finite.all(-1), beta[..., None] * (v - from_state(k)), jnp.nan)
    updates = chunks.causal_product(_inverse(jnp.where(finite, lower, 0)), alone, dtype)

    seen = jnp.where(jnp.tri(size, dtype=bool), matches(q), 0)
    o = from_state(q) + chunks.causal_product(seen, updates, dtype)
    added = _product(_for_each_head(k, state).mT, updates * between[..., -1, :, None])
    return from_start[..., -1, None, None] * state + added, (jnp.moveaxis(o, 3, 1), None)


def scan(
    sequences: Sequences,
    v: Array,
    q: Array,
    k: Array,
    g: Array,
    beta: Array,
    state: Array,
    scale: float,
    normalize: bool,
) -> tuple[Array, Array]:
    dtype, groups = checks.sum_dtype(q, k, v, state), k.shape[2]
    # Padding may hold NaN, which must reach no gradient either.
    q, k, v, g, beta = (where(sequences.real, x.astype(dtype)) for x in (q, k, v, g, beta))
    if normalize:
        q, k = (x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6) for x in (q, k))
    tokens = _Tokens(q * scale, k, *(grouped(x, 2, groups) for x in (v, g, beta)))
    keep_states = sequences.accepted is not None
    size = 1 if keep_states else chunks.size(sequences, _CHUNK)
    step = functools.partial(_token_step, keep_states) if size == 1 else _chunk_step
    return sequences.recur(step, state, tokens, size, groups, dtype)
