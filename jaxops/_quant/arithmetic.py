"""Float32 arithmetic that rounds as IEEE 754 says on every backend, as byte-exact encoders need."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


def bits_of(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def divide(a: ArrayLike, b: ArrayLike) -> Array:
    """a / b. XLA multiplies by the reciprocal of a constant, and divides approximately on GPUs."""
    a, b = jnp.broadcast_arrays(jnp.asarray(a, jnp.float32), jnp.asarray(b, jnp.float32))
    a_exponent, b_exponent = ((bits_of(x) >> 23) & 255 for x in (a, b))
    top, bottom = (bits_of(x) & 0x7FFFFF | 0x800000 for x in (a, b))
    short = (top < bottom).astype(jnp.int32)
    top <<= short
    guess = (top.astype(jnp.float32) / bottom.astype(jnp.float32) * 2**23).astype(jnp.int32)
    remainder = (top << 23) - guess * bottom  # Small, so the products may wrap.
    mantissa = guess + (2 * remainder + bottom) // (2 * bottom)
    exponent = a_exponent - b_exponent + 127 - short
    sign = (bits_of(a) ^ bits_of(b)) >> 31 << 31
    normal = [(e > 0) & (e < 255) for e in (a_exponent, b_exponent, exponent)]
    exact = from_bits(sign | ((exponent - 1) << 23) + mantissa)
    return jnp.where(normal[0] & normal[1] & normal[2], exact, a / b)


def reciprocal_or_zero(x: Array) -> Array:
    return jnp.where(x == 0, 0, divide(1, x))


def rounded_product(a: Array, b: Array) -> Array:
    """a * b for results below 2^30. The clamp keeps XLA from fusing it with a later addition."""
    return jnp.clip(a * b, -(2.0**30), 2.0**30)
