"""Rotary position embeddings."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.op import Op, public


def _reference(x: Array, positions: Array, frequencies: Array, interleaved: bool) -> Array:
    dtype, pairs = checks.sum_dtype(x), frequencies.shape[0]
    angles = positions.astype(dtype)[..., None, None] * frequencies.astype(dtype)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    turning = x[..., : 2 * pairs].astype(dtype)
    axis, shape = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    real, imaginary = jnp.unstack(turning.reshape(*x.shape[:-1], *shape), axis=axis)
    turned = jnp.stack([real * cos - imaginary * sin, imaginary * cos + real * sin], axis)
    return jnp.concatenate([turned.reshape(turning.shape).astype(x.dtype), x[..., 2 * pairs :]], -1)


# Each token is a row, so a sequence may be sharded too.
_op = Op("rope", "x: ... n d, positions: ...?, frequencies: f -> n d", _reference, split="n")


def _checked_positions(positions: ArrayLike) -> Array:
    dtypes = (
        x.dtype if isinstance(x, Array) else np.asarray(x).dtype for x in jax.tree.leaves(positions)
    )
    if not any(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        return checks.integers("rope", "positions", positions)
    floats = checks.floats("rope", "positions", positions)
    return floats.astype(checks.sum_dtype(floats))


@public
def rope(
    x: ArrayLike,
    positions: ArrayLike,
    frequencies: ArrayLike,
    *,
    interleaved: bool = False,
    implementation: str | None = None,
) -> Array:
    """Turns pairs of channels by the angles `position * frequency`.

    Angles are float32 products, as in the models' own code, and the result is rounded once, to
    the dtype of `x`.

    Args:
        x: [..., T, N, D].
        positions: Integers or floats that broadcast to [..., T].
        frequencies: [F], in radians per position. The first 2F channels turn, and the others
            pass through.
        interleaved: Pairs channel 2i with 2i + 1, as GGUF's Llama weights expect. By default i
            pairs with i + F, as Hugging Face's do.
        implementation: "xla", "native", or None for the fastest.
    """
    x = checks.floats("rope", "x", x)
    frequencies = checks.floats("rope", "frequencies", frequencies)
    if x.ndim >= 2 and frequencies.ndim == 1 and 2 * frequencies.size > x.shape[-1]:
        raise ValueError(
            f"rope: frequencies must number at most half of the {x.shape[-1]} channels of x, "
            f"got {frequencies.size}"
        )
    return _op(
        x=x,
        positions=_checked_positions(positions),
        frequencies=frequencies,
        interleaved=bool(interleaved),
        implementation=implementation,
    )
