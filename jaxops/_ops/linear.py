"""A product with a dense or quantised weight."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.op import Op, public
from jaxops._core.sharding import varying_like
from jaxops._quant import weights
from jaxops._quant.banded import ROWS as BAND_ROWS
from jaxops._quant.banded import from_bands

# The reference decodes this many weights at a time.
_SLAB = 1 << 21
_SMALL = 1 << 16  # A weight of no more is not worth a loop.


def _product(x: Array, matrix: Array) -> Array:
    dtype = checks.sum_dtype(x, matrix)
    if x.dtype != matrix.dtype:
        x, matrix = x.astype(dtype), matrix.astype(dtype)
    last_axes = (((x.ndim - 1,), (1,)), ((), ()))
    return lax.dot_general(x, matrix, last_axes, lax.Precision.HIGHEST, dtype)


def reference(
    x: Array,
    weight: Array,
    scale: Array | None,
    format: str | None,
    banded: bool = False,
    **_: object,
) -> Array:
    out, width = weight.shape[0], x.shape[-1]

    def product(rows: Array, scales: Array | None) -> Array:
        return _product(
            x, weights.values(from_bands(rows) if banded else rows, scales, format, width)
        )

    if format is None or out * width <= _SMALL or out < 2 * BAND_ROWS:
        return product(weight, scale).astype(x.dtype)
    # Two slabs at least: outside a loop, XLA would decode all of a model's weights at its start.
    slab = min(max(_SLAB // width // BAND_ROWS, 1), -(-out // (2 * BAND_ROWS))) * BAND_ROWS

    @jax.checkpoint  # Or the backward pass would keep every decoded slab.
    def fill(y: Array, start: Array) -> tuple[Array, None]:
        def rows(array: Array) -> Array:
            return lax.dynamic_slice_in_dim(array, start, slab)

        scales = None if scale is None else rows(jnp.broadcast_to(scale, (out,)))
        return lax.dynamic_update_slice_in_dim(y, product(rows(weight), scales), start, -1), None

    # The last slab is moved back to fit, and overlaps the one before it.
    y = varying_like(jnp.zeros((*x.shape[:-1], out), checks.sum_dtype(x)), x)
    return lax.scan(fill, y, jnp.arange(0, out, slab))[0].astype(x.dtype)


_op = Op("linear", "x: ... i, weight: o b, scale: o?, grid: g e", reference)


def check_width(op: str, x: Array, weight_shape: tuple[int, ...]) -> None:
    if x.shape[-1:] != weight_shape[-1:]:
        raise ValueError(
            f"{op}: x must have shape [..., in={weight_shape[-1]}] for weight "
            f"{list(weight_shape)}, got {list(x.shape)}"
        )


@public
def linear(
    x: ArrayLike, weight: weights.Weight, *, exact: bool = False, implementation: str | None = None
) -> Array:
    """`x` times the transpose of `weight`, summed in float32. The weight stays packed.

    Args:
        x: [..., in]. The result is [..., out], in its dtype.
        weight: [out, in], quantised or of any float dtype.
        exact: Keeps `x` as it is. Otherwise a kernel may, for speed, round each 32 values of `x`
            to int8 with one scale (quantised weights), or to the weight's dtype (16-bit weights).
        implementation: "xla", "native", or None for the fastest.
    """
    x, matrix = checks.floats("linear", "x", x), weights.checked("linear", weight, "out, in")
    check_width("linear", x, matrix.shape)
    return _op(x=x, **weights.arguments(matrix), exact=bool(exact), implementation=implementation)
