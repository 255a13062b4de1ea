"""How both caches hold keys and values: their dtypes, and the rounding on the way in."""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops._core import checks, export
from jaxops._ops import kv_int8


class Stores:
    """What both caches have. The scales are for int8."""

    _key: Array
    _value: Array
    _key_scale: Array | None
    _value_scale: Array | None

    @property
    def dtype(self) -> np.dtype:
        return dtype_of(self._key)

    def _operands(self) -> dict[str, Array | None]:
        stores = {"cached_key": self._key, "cached_value": self._value}
        return stores | {"key_scale": self._key_scale, "value_scale": self._value_scale}


def checked_size(op: str, name: str, value: int, least: int = 0) -> Any:
    size = checks.size(op, name, value)
    if not export.is_symbolic(size) and not least <= size < 2**31:
        raise ValueError(f"{op}: {name} must be from {least} to 2**31 - 1, got {size}")
    return size


def stores(
    op: str, slots: tuple[int, ...], head_dim: int, value_dim: int | None, dtype: DTypeLike
) -> list[tuple[tuple[int, ...], DTypeLike]]:
    """The shapes and dtypes of the keys, the values and any scales."""
    sizes = {"head_dim": head_dim, "value_dim": head_dim if value_dim is None else value_dim}
    if dtype is None or dtype not in (*checks.FLOATS, jnp.dtype(jnp.int8)):
        raise TypeError(
            f"{op}: dtype must be float32, bfloat16, float16, float64 or int8, "
            f"got {getattr(dtype, '__name__', dtype)}"
        )
    # bfloat16 is held as its bits: on a CPU, XLA would copy all of it to write one token.
    held: DTypeLike = jnp.uint16 if jnp.dtype(dtype) == jnp.bfloat16 else dtype
    vectors = [((*slots, checked_size(op, *size)), held) for size in sizes.items()]
    return vectors + [(slots, jnp.float32)] * 2 * (jnp.dtype(dtype) == jnp.int8)


def dtype_of(stored: Array) -> np.dtype:
    return jnp.dtype(jnp.bfloat16) if stored.dtype == jnp.uint16 else stored.dtype


def values_of(stored: Array) -> Array:
    return stored.view(dtype_of(stored))


def decoded(stored: Array, scale: Array | None) -> Array:
    """Keys or values as they were given, but for rounding."""
    if scale is None:
        return values_of(stored)
    return kv_int8.turned(stored * scale[..., None], back=True)


def incoming(op: str, x: Array, dtype: np.dtype, implementation: str | None) -> Array:
    """New keys or values, as the op that stores them in a cache of `dtype` takes them."""
    if dtype.itemsize < 4:
        x = _constant(x, op, dtype)
    return kv_int8.turned(x, implementation) if dtype == jnp.int8 and x.ndim else x


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _constant(x: Array, op: str, dtype: np.dtype) -> Array:
    return x


@_constant.defjvp
def _refuse_derivative(op: str, dtype: np.dtype, *_: object) -> NoReturn:
    raise ValueError(
        f"{op}: a cache of {dtype} would lose the derivatives of keys and values; "
        "use a cache of float32, give a model no cache, or apply stop_gradient"
    )


def narrowed_for(stored: Array, x: Array) -> Array:
    """A number too large becomes NaN, since a score of -inf would drop its token unnoticed."""
    dtype = dtype_of(stored)
    if jnp.promote_types(x.dtype, dtype) != dtype:
        limits = jnp.finfo(dtype)
        overflow = np.array(2.0**limits.maxexp * (1 - float(limits.eps) / 4), checks.sum_dtype(x))
        x *= jnp.where((abs(x) >= overflow) & jnp.isfinite(x), jnp.nan, 1)
    return x.astype(dtype).view(stored.dtype)


def after(slots: Array, *tokens: Array) -> Array:
    """The same slots [..., t] for each head, but not known until all `tokens` [..., t, k, d] are.

    XLA copies a buffer that a loop reads, unless its next update is seen to wait for the loop. So
    keys and values wait for each other. An `optimization_barrier` is gone before that is decided.
    """
    slots = slots[..., None]
    for x in tokens:
        first = x[..., :1]
        slots += ((first < 0) & (first > 0)).any(axis=-1)
    return slots
