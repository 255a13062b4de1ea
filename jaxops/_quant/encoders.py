"""Chooses scales and codes for blocks x [..., n]. A block's own numbers are [..., 1]."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._quant import floats
from jaxops._quant.arithmetic import bits_of, divide, from_bits, reciprocal_or_zero, rounded_product

IQ4_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)
# The searches stretch a block's range by this many steps either way.
_STEPS = 10


def _largest(x: Array) -> Array:
    return jnp.max(x, axis=-1, keepdims=True)


def _total(x: Array) -> Array:
    return jnp.sum(x, axis=-1, keepdims=True)


def _extreme(x: Array) -> Array:
    """The first element of largest magnitude."""
    return jnp.take_along_axis(x, jnp.argmax(jnp.abs(x), axis=-1, keepdims=True), axis=-1)


def _as_half(x: Array) -> Array:
    """What is left of x once it is stored; XLA would drop a plain pair of casts."""
    subnormal = jnp.round(x * 2**24) * 2**-24
    return jnp.where(jnp.abs(x) < 2**-14, subnormal, lax.reduce_precision(x, 5, 10))


def _nearest(y: Array, low: int, high: int) -> Array:
    return jnp.clip(jnp.round(y), low, high)


def _runs(x: Array, length: int) -> Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // length, length)


def _joined(codes: Array) -> Array:
    return codes.reshape(*codes.shape[:-2], codes.shape[-2] * codes.shape[-1]).astype(jnp.int32)


# ggml's own rules, which give its exact bytes.


def centred(x: Array, zero: int) -> tuple[Array, Array]:
    d = _extreme(x) * (-1 / zero)
    codes = (rounded_product(x, reciprocal_or_zero(d)) + (zero + 0.5)).astype(jnp.int32)
    return d, jnp.clip(codes, 0, 2 * zero - 1)


def offset(x: Array, top: int) -> tuple[Array, Array, Array]:
    low = jnp.min(x, axis=-1, keepdims=True)
    d = divide(_largest(x) - low, top)
    codes = (rounded_product(x - low, reciprocal_or_zero(d)) + 0.5).astype(jnp.int32)
    return d, low, jnp.clip(codes, 0, top)


def signed_bytes(x: Array) -> tuple[Array, Array]:
    d = divide(_largest(jnp.abs(x)), 127)
    codes = lax.round(rounded_product(x, reciprocal_or_zero(d)), lax.RoundingMethod.AWAY_FROM_ZERO)
    return d, jnp.clip(codes.astype(jnp.int32), -127, 127)


def _fp4_codes(y: Array, *, ties_to_even: bool) -> Array:
    magnitude = floats.e2m1_magnitude(y, ties_to_even=ties_to_even)
    return jnp.where((y < 0) & (magnitude > 0), magnitude + 8, magnitude)


def mxfp4(x: Array) -> tuple[Array, Array]:
    bits = bits_of(_largest(jnp.abs(x)))
    # ggml floors a float32 logarithm, which rounds up to a whole number just below a power of 2.
    shortfall = 1 - from_bits(bits & 0x7FFFFF | 126 << 23)
    above = ((bits >> 23) - 126).astype(jnp.float32)
    logarithm = above - rounded_product(shortfall, jnp.float32(np.log2(np.e)))
    exponent = jnp.clip(jnp.floor(logarithm).astype(jnp.int32) + 125, 0, 253)
    codes = _fp4_codes(x * from_bits((254 - exponent) << 23), ties_to_even=False)
    # ggml decodes no NaN in this format, so a block that is not finite gets the largest codes.
    finite = jnp.isfinite(x).all(axis=-1, keepdims=True)
    return jnp.where(finite, exponent, 255), jnp.where(finite, codes, 7)


def nvfp4(x: Array) -> tuple[Array, Array]:
    runs = _runs(x, 16)
    scales = floats.to_e4m3(jnp.fmin(divide(_largest(jnp.abs(runs)), 6), floats.E4M3_MAX))
    scaled = runs * reciprocal_or_zero(floats.from_e4m3(scales))
    return _joined(scales), _joined(_fp4_codes(scaled, ties_to_even=True))


# Searches for the least weighted squared error.


def _importance(x: Array) -> Array:
    """Errors in large values hurt a model more."""
    return jnp.abs(x) + jnp.sqrt(jnp.mean(x * x, axis=-1, keepdims=True))


def _best(candidate: Callable[[Array], tuple[Array, ...]]) -> tuple[Array, ...]:
    """Of `candidate(step)`'s (error, *fit), the first fit with the least error."""

    def keep_better(best: tuple[Array, ...], step: Array) -> tuple[tuple[Array, ...], None]:
        new = candidate(step)
        return jax.tree.map(lambda a, b: jnp.where(new[0] < best[0], a, b), new, best), None

    steps = jnp.arange(-_STEPS, _STEPS + 1, dtype=jnp.float32)
    return lax.scan(keep_better, candidate(steps[0]), steps[1:])[0][1:]


def _fit_scale(
    x: Array, levels: Callable[[Array], Array], reach: Callable[[Array], Array]
) -> Array:
    """The best s for x ≈ s·levels(x / s), trying to put the extreme value at each `reach(step)`."""
    weight, unit = _importance(x), reciprocal_or_zero(_extreme(x))

    def candidate(step: Array) -> tuple[Array, ...]:
        q = levels(x * (unit * reach(step)))
        product, norm = _total(weight * q * x), _total(weight * q * q)
        scale = jnp.where(norm > 0, product / norm, 0)
        return -scale * product, scale

    return _best(candidate)[0]


def _small_integers(scales: Array, zero: int) -> tuple[Array, Array, Array]:
    """Run scales [..., n, 1] as d times integers in [-zero, zero); also what that makes them."""
    d = _as_half(_extreme(scales[..., 0]) * (-1 / zero))
    integers = _nearest(scales * reciprocal_or_zero(d)[..., None], -zero, zero - 1)
    return d, _joined(integers), d[..., None] * integers


def symmetric(x: Array, zero: int, scale_zero: int) -> tuple[Array, Array, Array]:
    """d, signed scales of runs of 16, and codes in [0, 2·zero)."""

    def levels(y: Array) -> Array:
        return _nearest(y, -zero, zero - 1)

    runs = _runs(x, 16)
    fitted = _fit_scale(runs, levels, lambda step: -(zero + 0.1 * step))
    d, integers, scales = _small_integers(fitted, scale_zero)
    return d, integers, _joined(levels(runs * reciprocal_or_zero(scales))) + zero


def _iq4_codes(y: Array) -> Array:
    midpoints = (IQ4_LEVELS[1:] + IQ4_LEVELS[:-1]) / 2
    return sum(((y > midpoint).astype(jnp.int32) for midpoint in midpoints), jnp.int32(0))


def _fit_iq4(x: Array) -> Array:
    def reach(step: Array) -> Array:
        # The levels are lopsided, so odd steps try the extreme value at the other end.
        return jnp.where(step % 2 == 0, -127 + 1.5 * step, 113 + 1.5 * step)

    return _fit_scale(x, lambda y: jnp.asarray(IQ4_LEVELS)[_iq4_codes(y)], reach)


def iq4_nl(x: Array) -> tuple[Array, Array]:
    d = _as_half(_fit_iq4(x))
    return d, _iq4_codes(x * reciprocal_or_zero(d))


def iq4_xs(x: Array) -> tuple[Array, Array, Array]:
    runs = _runs(x, 32)
    d, integers, scales = _small_integers(_fit_iq4(runs), 32)
    return d, integers, _joined(_iq4_codes(runs * reciprocal_or_zero(scales)))


def _fit_scale_and_minimum(x: Array, top: int) -> tuple[Array, ...]:
    """The best s and m >= 0 for x ≈ s·q - m, with q in [0, top]."""
    weight, low = _importance(x), jnp.minimum(jnp.min(x, axis=-1, keepdims=True), 0)
    unit = reciprocal_or_zero(_largest(x) - low)
    w, wx = _total(weight), _total(weight * x)

    def candidate(step: Array) -> tuple[Array, ...]:
        q = _nearest((x - low) * (unit * (top + 0.1 * step)), 0, top)
        wq, wqq, wqx = _total(weight * q), _total(weight * q * q), _total(weight * q * x)
        spread = w * wqq - wq * wq
        flat = jnp.where(wq > 0, 0, -low)  # All the codes are equal.
        minimum = jnp.where(spread > 1e-4 * w * w, (wq * wqx - wqq * wx) / spread, flat)
        minimum = jnp.maximum(minimum, 0)
        scale = jnp.where(wqq > 0, jnp.maximum(wqx + minimum * wq, 0) / wqq, 0)
        return _total(weight * (scale * q - minimum - x) ** 2), scale, minimum

    return _best(candidate)


def affine(x: Array, run: int, top: int, scale_top: int) -> tuple[Array, ...]:
    """d, dmin, each run's integer scale and minimum, and codes in [0, top]."""

    def unsigned(values: Array) -> tuple[Array, Array, Array]:
        d = _as_half(_largest(values[..., 0]) * (1 / scale_top))
        integers = _nearest(values * reciprocal_or_zero(d)[..., None], 0, scale_top)
        return d, _joined(integers), d[..., None] * integers

    runs = _runs(x, run)
    (d, a, scales), (dmin, b, minimums) = map(unsigned, _fit_scale_and_minimum(runs, top))
    return d, dmin, a, b, _joined(_nearest((runs + minimums) * reciprocal_or_zero(scales), 0, top))
