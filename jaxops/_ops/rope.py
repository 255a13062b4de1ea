"""Rotary position embeddings."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.backward import Backward
from jaxops._core.op import Op, public
from jaxops._ops.rms_norm import rms_norm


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
_op = Op(
    "rope",
    "x: ... n d, positions: ...?, frequencies: f -> n d",
    _reference,
    split="n",
    backward=Backward("x", is_linear=True),
)


def _qkv_reference(
    x: Array,
    query_norm: Array | None,
    key_norm: Array | None,
    eps: float,
    kv_heads: int,
    **how: Any,
) -> tuple[Array, ...]:
    def turned(x: Array, norm: Array | None) -> Array:
        x = x if norm is None else rms_norm(x, norm, eps=eps)
        return _op(x=x, **how, implementation=None)

    heads = x.shape[-2] - 2 * kv_heads
    query, key, value = jnp.split(x, [heads, heads + kv_heads], axis=-2)
    return turned(query, query_norm), turned(key, key_norm), value


_qkv_op = Op(
    "rope_qkv",
    "x: ... n d, positions: ...?, frequencies: f, query_norm: d, key_norm: d",
    _qkv_reference,
    composed=True,
)


def _operands(op: str, x: ArrayLike, positions: Any, frequencies: ArrayLike) -> dict[str, Array]:
    x, frequencies = checks.floats(op, "x", x), checks.floats(op, "frequencies", frequencies)
    if x.ndim >= 2 and frequencies.ndim == 1 and 2 * frequencies.size > x.shape[-1]:
        raise ValueError(
            f"{op}: frequencies must number at most half of the {x.shape[-1]} channels of x, "
            f"got {frequencies.size}"
        )
    leaves = (p if isinstance(p, Array) else np.asarray(p) for p in jax.tree.leaves(positions))
    if any(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in leaves):
        positions = checks.floats(op, "positions", positions)
        positions = positions.astype(checks.sum_dtype(positions))
    else:
        positions = checks.integers(op, "positions", positions)
    return {"x": x, "positions": positions, "frequencies": frequencies}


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
    operands = _operands("rope", x, positions, frequencies)
    return _op(**operands, interleaved=bool(interleaved), implementation=implementation)


@public
def rope_qkv(
    x: ArrayLike,
    positions: ArrayLike,
    frequencies: ArrayLike,
    kv_heads: int,
    *,
    query_norm: ArrayLike | None = None,
    key_norm: ArrayLike | None = None,
    eps: float = 1e-6,
    interleaved: bool = False,
    implementation: str | None = None,
) -> tuple[Array, Array, Array]:
    """Cuts a stacked projection into queries, keys and values, and applies `rope` to the first two.

    On a CPU it is one kernel, which passes over memory once.

    Args:
        x: [..., T, N + 2K, D]: the N query heads, then K = `kv_heads` key heads and K value heads.
        query_norm: [D], the weight of an `rms_norm` of each query head, before it is turned.
        key_norm: Likewise.

    The other arguments are those of `rope`.
    """
    op = _qkv_op.name
    operands = _operands(op, x, positions, frequencies)
    kv_heads, shape = checks.static_int(op, "kv_heads", kv_heads), operands["x"].shape
    if len(shape) >= 2 and not 0 <= 2 * kv_heads <= shape[-2]:
        raise ValueError(
            f"{op}: x {list(shape)} cannot have {kv_heads} heads of keys and of values"
        )
    return _qkv_op(
        **operands,
        **checks.given_floats(op, query_norm=query_norm, key_norm=key_norm),
        eps=checks.static_float(op, "eps", eps),
        kv_heads=kv_heads,
        interleaved=bool(interleaved),
        implementation=implementation,
    )
