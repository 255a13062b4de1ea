"""The references' matrix products: float32 on a CPU, and on 16-bit factors elsewhere.

An accelerator multiplies 16-bit matrices many times faster than float32 ones. The product of two
16-bit numbers is exact in float32, and a float32 number is the sum of two or three of them.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core import checks
from jaxops._core.derivatives import differentiable_like


def by_platform(cpu: Callable[[], Any], accelerator: Callable[[], Any]) -> Any:
    """Runs the one for the platform that the program is compiled for."""
    return lax.platform_dependent(cpu=cpu, default=accelerator)


def with_size(function: Callable[[int], Any], *, cpu: int, accelerator: int) -> Any:
    """`function(size)`, with the size that suits the platform."""
    if cpu == accelerator:
        return function(cpu)
    return by_platform(lambda: function(cpu), lambda: function(accelerator))


def is_narrow(dtype: DTypeLike) -> bool:
    return dtype in (jnp.bfloat16, jnp.float16)


def einsum(
    subscripts: str,
    a: Array,
    b: Array,
    dtypes: tuple[DTypeLike, DTypeLike] | None = None,
    parts: int | None = None,
    any_range: bool = False,
) -> Array:
    """`jnp.einsum`, summed in float32 at least. If `b` fits 16 bits, accelerators keep it so.

    Args:
        subscripts: They sum over the last axis of `a`. If `a` is wider than `b`, its other axes
            come first in the result.
        dtypes: Dtypes that hold the values of `a` and `b` exactly; by default their own.
        parts: How many 16-bit numbers stand for each of `a`; by default enough for its dtype.
        any_range: float16 parts drop what is under 2⁻³⁹ of the largest in a row of `a`. This
            keeps it, at thrice the cost, by splitting a float16 `b` into bfloat16 too.
    """
    of_a, of_b = dtypes or (a.dtype, b.dtype)
    in_full = functools.partial(_summed, subscripts, lax.Precision.HIGHEST)
    if not is_narrow(of_b) or checks.sum_dtype(a, b) != jnp.float32:
        return in_full(a, b)

    def narrowly(a: Array, b: Array) -> Array:
        if of_a == of_b:
            return _narrow_product(subscripts, a.astype(of_b), b.astype(of_b))
        if any_range and of_b == jnp.float16:
            high, low = (_product_of_parts(subscripts, a, x, 3) for x in _parts(b, jnp.bfloat16, 2))
            return high + low
        count = parts or (3 if (of_a, of_b) == (jnp.float32, jnp.bfloat16) else 2)
        return _product_of_parts(subscripts, a, b.astype(of_b), count)

    # Derivatives through the parts would be rounded to 16 bits at every step.
    accelerated = differentiable_like(
        narrowly, functools.partial(_summed, subscripts, lax.Precision.HIGH)
    )
    return by_platform(lambda: in_full(a, b), lambda: accelerated(a, b))


def _summed(subscripts: str, precision: lax.Precision, a: Array, b: Array) -> Array:
    dtype = checks.sum_dtype(a, b)
    if a.dtype != b.dtype:
        a, b = a.astype(dtype), b.astype(dtype)
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=dtype)


def _narrow_product(subscripts: str, a: Array, b: Array) -> Array:
    # A TPU has no float16 products, and by default would round the factors to bfloat16.
    precision = lax.Precision.HIGH if b.dtype == jnp.float16 else lax.Precision.DEFAULT
    return _summed(subscripts, precision, a, b)


def _product_of_parts(subscripts: str, a: Array, b: Array, count: int) -> Array:
    a = a.astype(jnp.float32)
    unit = _unit_for_float16(a) if b.dtype == jnp.float16 else jnp.ones((), a.dtype)
    # One product for all the parts, so that `b` is read once.
    stacked = jnp.stack(_parts(a / unit[..., None], b.dtype, count))
    terms = _narrow_product("Z" + subscripts.replace("->", "->Z"), stacked, b)
    # An infinite factor makes NaN of the lesser terms.
    total = jnp.where(jnp.isfinite(terms[0]), terms.sum(0), terms[0])
    return total * lax.expand_dims(unit, range(unit.ndim, total.ndim))


def _parts(x: Array, dtype: DTypeLike, count: int) -> list[Array]:
    """Numbers of `dtype` whose sum is `x`, the largest first. Only the last is rounded."""
    rest, parts = x.astype(jnp.float32), []
    for _ in range(count - 1):
        parts.append(_leading_bits(rest, _bits(dtype)))
        rest -= parts[-1]
    return [part.astype(dtype) for part in (*parts, rest)]


def _unit_for_float16(x: Array) -> Array:
    """For each row, the power of two that brings it to the top of float16's short range."""
    largest = jnp.max(jnp.abs(x), axis=-1, where=jnp.isfinite(x), initial=2.0**-100)
    return _leading_bits(largest, 1) * 2.0**-14


def _bits(dtype: DTypeLike) -> int:
    return int(jnp.finfo(dtype).nmant) + 1


def _leading_bits(x: Array, count: int) -> Array:
    """By a mask, since XLA may drop a conversion to 16 bits and back."""
    mask = np.int32(-1 << (_bits(jnp.float32) - count))
    return (x.view(jnp.int32) & mask).view(jnp.float32)
