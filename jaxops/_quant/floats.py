"""The small floats of NVFP4 and MXFP4: E2M1 elements, and E4M3 and E8M0 scales."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._quant.arithmetic import bits_of, from_bits

E2M1_MAX, E4M3_MAX = 6.0, 448.0
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
E2M1 = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_MIDPOINTS = (_MAGNITUDES[1:] + _MAGNITUDES[:-1]) / 2


def e2m1_magnitude(y: Array, *, ties_to_even: bool) -> Array:
    """The code of the nearest magnitude; ties go to the even code, or else towards zero.

    NaN gives the largest code.
    """
    size = jnp.abs(y)
    stays = [
        size < midpoint if ties_to_even and code % 2 else size <= midpoint
        for code, midpoint in enumerate(_MIDPOINTS)
    ]
    return 7 - sum((below.astype(jnp.int32) for below in stays), jnp.int32(0))


def from_e2m1(codes: Array) -> Array:
    magnitude = codes & 7
    bits = jnp.where(magnitude < 2, magnitude * (126 << 23), (magnitude + 252) << 22)
    return from_bits(bits | codes >> 3 << 31)


def to_e4m3(x: Array) -> Array:
    """The nearest code, ties to even, of 0 <= x <= 448."""
    bits = bits_of(x)
    normal = (bits - (120 << 23) + 0x7FFFF + ((bits >> 20) & 1)) >> 20
    return jnp.where(x < 2**-6, jnp.round(x * 2**9).astype(jnp.int32), normal)


def from_e4m3(codes: Array) -> Array:
    """The magnitude of a code, with no special meaning for 0x7F."""
    codes &= 0x7F
    subnormal = codes.astype(jnp.float32) * 2**-9
    return jnp.where(codes < 8, subnormal, from_bits((codes << 20) + (120 << 23)))
