"""What the recurrences share when plain JAX takes a chunk of tokens at a time."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxops._core.export import positive
from jaxops._ops import products
from jaxops._ops.sequences import Sequences


def size(sequences: Sequences, most: int) -> int:
    """Every packed sequence rounds up to a whole chunk, so short ones get short chunks."""
    mean_length = (sequences.real.size + sequences.count - 1) // sequences.count
    return positive(jax.core.min_dim(most, mean_length))


def times(subscripts: str, a: Array, b: Array, dtype_of_b: DTypeLike) -> Array:
    return products.einsum(subscripts, a, b, (a.dtype, dtype_of_b), any_range=True)


def decays(log_decay: Array, given: DTypeLike) -> tuple[Array, Array]:
    """What is left at token i of token j ≤ i, [r, g, e, i, j], and of the chunk's first state.

    Args:
        log_decay: [r, g, e, tokens].
        given: The dtype of the op's tokens. The product here is as narrow as they are.
    """
    count, dtype = log_decay.shape[-1], log_decay.dtype
    # The floor keeps -inf from meeting the zeros of the masks below.
    log_decay = jnp.maximum(log_decay, -1e30)
    up_to = jnp.where(jnp.tri(count, dtype=bool), log_decay[..., None, :], 0)
    # Each span (j, i] is summed by itself: a difference of running sums would cancel.
    after = jnp.tri(count, k=-1, dtype=dtype)
    dtype_of_after = jnp.bfloat16 if products.is_narrow(given) else dtype
    return jnp.exp(times("rgeik,kj->rgeij", up_to, after, dtype_of_after)), jnp.exp(up_to.sum(-1))


def causal_product(lower: Array, x: Array, dtype_of_x: DTypeLike) -> Array:
    """`lower @ x`, where the triangle's zeros must not carry a NaN to earlier tokens."""
    finite, count = jnp.isfinite(x), x.shape[-2]
    token = jnp.arange(count, dtype=jnp.int32)[:, None]
    first_bad = jnp.min(jnp.where(finite, count, token), axis=-2, keepdims=True)
    product = times("...ij,...jp->...ip", lower, jnp.where(finite, x, 0), dtype_of_x)
    return jnp.where(token < first_bad, product, jnp.nan)
