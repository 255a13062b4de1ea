"""A product with a dense or quantised weight."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks, native
from jaxops._core.dispatch import Kernel, Substitute, few_or_many
from jaxops._core.op import Op, public
from jaxops._core.sharding import varying_like
from jaxops._ops import products
from jaxops._ops.quantize import dequantize_op
from jaxops._quant import weights
from jaxops._quant.banded import ROWS as BAND_ROWS
from jaxops._quant.banded import from_bands

# The reference decodes this many weights at a time. An accelerator pays for each slab's launches.
_CPU_SLAB = 1 << 21
_ACCELERATOR_SLAB = 1 << 23
_SMALL = 1 << 16  # A weight of no more is not worth a loop.


def _times_decoded(x: Array, matrix: Array, exact: bool) -> Array:
    """Unless `exact`, an accelerator rounds the float32 `matrix` to the 16 bits of `x`."""

    def plainly() -> Array:
        return products.einsum("...i,oi->...o", x, matrix)

    def narrowly() -> Array:
        y = products.einsum("oi,...i->o...", matrix, x, parts=None if exact else 1)
        return jnp.moveaxis(y, 0, -1)

    return products.by_platform(plainly, narrowly) if products.is_narrow(x.dtype) else plainly()


def sums(
    x: Array, weight: Array, scale: Array | None, format: str | None, banded: bool, exact: bool
) -> Array:
    """The product, before it is rounded to the dtype of `x`."""
    if format is None:
        return products.einsum("...i,oi->...o", x, weight)
    out, width = weight.shape[0], x.shape[-1]

    def product(rows: Array, scales: Array | None) -> Array:
        matrix = weights.values(from_bands(rows) if banded else rows, scales, format, width)
        return _times_decoded(x, matrix, exact)

    if out * width <= _SMALL or out < 2 * BAND_ROWS:
        return product(weight, scale)

    def in_slabs(slab: int) -> Array:
        @jax.checkpoint  # Or the backward pass would keep every decoded slab.
        def fill(y: Array, start: Array) -> tuple[Array, None]:
            def rows(array: Array) -> Array:
                return lax.dynamic_slice_in_dim(array, start, slab)

            scales = None if scale is None else rows(jnp.broadcast_to(scale, (out,)))
            part = product(rows(weight), scales)
            return lax.dynamic_update_slice_in_dim(y, part, start, -1), None

        # The last slab is moved back to fit, and overlaps the one before it.
        y = varying_like(jnp.zeros((*x.shape[:-1], out), checks.sum_dtype(x)), x)
        return lax.scan(fill, y, jnp.arange(0, out, slab))[0]

    def rows_in(size: int) -> int:
        # Two slabs at least: outside a loop, XLA would decode all a model's weights at its start.
        return min(max(size // width // BAND_ROWS, 1), -(-out // (2 * BAND_ROWS))) * BAND_ROWS

    return products.with_size(
        in_slabs, cpu=rows_in(_CPU_SLAB), accelerator=rows_in(_ACCELERATOR_SLAB)
    )


def reference(
    x: Array,
    weight: Array,
    scale: Array | None,
    format: str | None,
    banded: bool = False,
    exact: bool = False,
    **_: object,
) -> Array:
    return sums(x, weight, scale, format, banded, exact).astype(x.dtype)


def rows_for_each_matrix(x: Array, weight: Array) -> str:
    return few_or_many(-(-checks.count_rows(x) // max(checks.count_rows(weight, 2), 1)))


def _kind(x: Array, weight: Array, format: str | None, exact: bool, **_: object) -> str:
    storage = "dense" if format is None else "packed and exact" if exact else "packed"
    return f"{storage}, {rows_for_each_matrix(x, weight)}"


def scratch(x: Array, **_: object) -> int:
    return native.scratch_bytes("cuda", "linear", rows=checks.count_rows(x), width=x.shape[-1])


def _decoded_product(x: Array, exact: bool, **weight: Any) -> Array:
    """Decodes the matrix for XLA's product: in bfloat16 or TensorFloat-32, unless `exact`."""
    dtype = jnp.dtype(jnp.bfloat16 if x.dtype == jnp.bfloat16 and not exact else jnp.float32)
    matrix = dequantize_op(**weight, width=x.shape[-1], dtype=dtype, implementation="native")
    precision = lax.Precision.HIGHEST if exact else lax.Precision.HIGH
    last_axes = (((x.ndim - 1,), (1,)), ((), ()))
    return lax.dot_general(x.astype(dtype), matrix, last_axes, precision, "float32").astype(x.dtype)


def _decoded_misfit(
    weight: Array, scale: Array | None, format: str | None, **_: object
) -> str | None:
    is_one = weight.ndim == 2 and (scale is None or scale.ndim == 1)
    return None if format and is_one else "it takes one packed matrix"


_DECODED = Substitute(_decoded_product, _decoded_misfit)
_op = Op(
    "linear",
    "x: ... i, weight: o b, scale: o?, grid: g e",
    reference,
    kernels={"cuda": Kernel(kind=_kind, substitutes={"decoded": _DECODED}, scratch=scratch)},
)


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
            An accelerator may also round quantised weights to the dtype of a 16-bit `x`.
        implementation: "xla", "native", or None for the fastest.
    """
    x, matrix = checks.floats("linear", "x", x), weights.checked("linear", weight, "out, in")
    check_width("linear", x, matrix.shape)
    return _op(x=x, **weights.arguments(matrix), exact=bool(exact), implementation=implementation)
