"""A product with a dense or quantised weight."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks, native
from jaxops._core.backward import Backward
from jaxops._core.dispatch import Kernel, Substitute, few_or_many
from jaxops._core.op import Op, public
from jaxops._core.sharding import varying_like
from jaxops._ops import products
from jaxops._ops.quantize import dequantize_op
from jaxops._quant import weights
from jaxops._quant.interleaving import GROUP_ROWS, to_rows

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


def _most_shards(stored: Array) -> int:
    """A multiple of the number of parts into which XLA may have cut its first axis."""
    mesh = jax.typeof(stored).sharding.mesh
    sizes = [mesh.shape[name] for name in mesh.auto_axes]
    return math.gcd(jax.device_count() if mesh.empty else math.prod(sizes), len(stored))


def sums(x: Array, stored: Array, scale: Array | None, format: str | None, exact: bool) -> Array:
    """The product with rows or groups of rows, before it is rounded to the dtype of `x`."""
    if format is None:
        return products.einsum("...i,oi->...o", x, stored)
    unit = GROUP_ROWS if stored.ndim == 3 else 1
    out, width = len(stored) * unit, x.shape[-1]

    def product(part: Array, scales: Array | None) -> Array:
        matrix = weights.values(part if unit == 1 else to_rows(part), scales, format, width)
        return _times_decoded(x, matrix, exact)

    if out * width <= _SMALL or out < 2 * GROUP_ROWS:
        return product(stored, scale)

    # A slab takes the same rows of every shard, or XLA would gather the weight to slice it.
    shards = _most_shards(stored)
    height = out // shards
    stored = stored.reshape(shards, -1, *stored.shape[1:])
    if scale is not None:
        scale = jnp.broadcast_to(scale, (out,)).reshape(shards, height)

    def in_slabs(slab: int) -> Array:
        @jax.checkpoint  # Or the backward pass would keep every decoded slab.
        def fill(y: Array, start: Array) -> tuple[Array, None]:
            def rows(array: Array, unit: int) -> Array:
                some = lax.dynamic_slice_in_dim(array, start // unit, slab // unit, axis=1)
                return lax.collapse(some, 0, 2)

            part = product(rows(stored, unit), None if scale is None else rows(scale, 1))
            part = part.reshape(*x.shape[:-1], shards, slab)
            return lax.dynamic_update_slice_in_dim(y, part, start, -1), None

        # The last slab is moved back to fit, and overlaps the one before it.
        y = varying_like(jnp.zeros((*x.shape[:-1], shards, height), checks.sum_dtype(x)), x, stored)
        return lax.scan(fill, y, jnp.arange(0, height, slab))[0].reshape(*x.shape[:-1], out)

    def rows_in(size: int) -> int:
        # Two slabs at least: outside a loop, XLA would decode all a model's weights at its start.
        groups = min(max(size // width // shards // GROUP_ROWS, 1), -(-height // (2 * GROUP_ROWS)))
        return min(groups * GROUP_ROWS, height)

    return products.with_size(
        in_slabs, cpu=rows_in(_CPU_SLAB), accelerator=rows_in(_ACCELERATOR_SLAB)
    )


def _reference(
    x: Array,
    weight: Array,
    row_groups: Array | None,
    scale: Array | None,
    grid: Array | None,
    bias: Array | None,
    format: str | None,
    exact: bool,
    exact_gradient: bool = True,
) -> Array:
    y = sums(x, weight if row_groups is None else row_groups, scale, format, exact)
    return (y if bias is None else y + bias).astype(x.dtype)


def rows_for_each_matrix(rows: int, weight: Array, row_groups: Array | None, **_: Any) -> str:
    count = checks.count_rows(weight, 2) if row_groups is None else checks.count_rows(row_groups, 3)
    return few_or_many(-(-rows // max(count, 1)))


def _kind(x: Array, format: str | None, exact: bool, **weight: Any) -> str:
    storage = "dense" if format is None else "packed and exact" if exact else "packed"
    return f"{storage}, {rows_for_each_matrix(checks.count_rows(x), **weight)}"


def _scratch(x: Array, **_: object) -> int:
    return native.scratch_bytes("cuda", "linear", rows=checks.count_rows(x), width=x.shape[-1])


def _decoded_product(
    x: Array, bias: Array | None, exact: bool, exact_gradient: bool = True, **weight: Any
) -> Array:
    """Decodes the matrix for XLA's product: in bfloat16 or TensorFloat-32, unless `exact`."""
    dtype = jnp.dtype(jnp.bfloat16 if x.dtype == jnp.bfloat16 and not exact else jnp.float32)
    matrix = dequantize_op(**weight, width=x.shape[-1], dtype=dtype, implementation="native")
    precision = lax.Precision.HIGHEST if exact else lax.Precision.HIGH
    last_axes = (((x.ndim - 1,), (1,)), ((), ()))
    y = lax.dot_general(x.astype(dtype), matrix, last_axes, precision, "float32")
    return (y if bias is None else y + jnp.broadcast_to(bias, y.shape)).astype(x.dtype)


def _decoded_misfit(
    weight: Array, row_groups: Array | None, scale: Array | None, format: str | None, **_: object
) -> str | None:
    is_one = weight.ndim == 2 if row_groups is None else row_groups.ndim == 3
    fits = format and is_one and (scale is None or scale.ndim == 1)
    return None if fits else "it takes one packed matrix"


_CUDA = Kernel(
    kind=_kind,
    substitutes={"decoded": Substitute(_decoded_product, _decoded_misfit)},
    scratch=_scratch,
    adapt=weights.in_rows,
)
# Only the gradient of `x`: that of a dense weight is a plain product, which XLA does well.
BACKWARD: Backward = Backward("x", is_linear=True)
op = Op(
    "linear",
    f"x: ... i, {weights.MATRIX}, bias: o -> o",
    _reference,
    split=weights.OUTPUT_ROWS,
    kernels={"cuda": _CUDA},
    backward=BACKWARD,
)


def check_width(op: str, x: Array, weight_shape: tuple[int, ...], gated: bool = False) -> None:
    name, width = ("2*in", 2 * weight_shape[-1]) if gated else ("in", weight_shape[-1])
    if x.shape[-1:] != (width,):
        raise ValueError(
            f"{op}: x must have shape [..., {name}={width}] for weight {list(weight_shape)}, "
            f"got {list(x.shape)}"
        )


def optional_floats(
    op: str, name: str, value: ArrayLike | None, shape: tuple[int, ...]
) -> Array | None:
    """For sizes that a packed weight's bytes do not show to the signature."""
    if value is None:
        return None
    x = checks.floats(op, name, value)
    checks.shape(op, name, x.shape, *shape)
    return x


def checked_bias(op: str, bias: ArrayLike | None, out: int) -> Array | None:
    bias = optional_floats(op, "bias", bias, (out,))
    return None if bias is None else bias.astype(checks.sum_dtype(bias))


@public
def linear(
    x: ArrayLike,
    weight: weights.Weight,
    bias: ArrayLike | None = None,
    *,
    exact: bool = False,
    implementation: str | None = None,
) -> Array:
    """`x` times the transpose of `weight`, summed in float32. The weight stays packed.

    Args:
        x: [..., in]. The result is [..., out], in its dtype.
        weight: [out, in], quantised or of any float dtype.
        bias: [out], of any float dtype. It is added before the result is rounded.
        exact: Keeps `x` as it is. Otherwise a kernel may, for speed, round each 32 values of `x`
            to int8 with one scale (quantised weights), or to the weight's dtype (16-bit weights).
            An accelerator may also round quantised weights to the dtype of a 16-bit `x`.
        implementation: "xla", "native", or None for the fastest.
    """
    x, matrix = checks.floats("linear", "x", x), weights.checked("linear", weight, "out, in")
    check_width("linear", x, matrix.shape)
    return op(
        x=x,
        **weights.arguments(matrix),
        bias=checked_bias("linear", bias, matrix.shape[0]),
        exact=bool(exact),
        implementation=implementation,
    )
