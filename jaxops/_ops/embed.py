"""Rows of a dense or quantised table."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._core import checks
from jaxops._core.dispatch import Kernel
from jaxops._core.op import Op, public
from jaxops._quant import interleaving, weights


def _reference(
    ids: Array,
    weight: Array,
    row_groups: Array | None,
    scale: Array | None,
    grid: Array | None,
    format: str | None,
    width: int,
    dtype: DTypeLike,
) -> Array:
    count = weight.shape[0] if row_groups is None else row_groups.shape[0] * interleaving.GROUP_ROWS
    if count == 0:
        return jnp.zeros((*ids.shape, width), dtype)
    row_scales = None if scale is None else jnp.take(scale, ids, mode="clip")
    if row_groups is None:
        stored = jnp.take(weight, ids, axis=0, mode="clip")
    else:
        stored = interleaving.take_rows(row_groups, ids)
    rows = weights.values(stored, row_scales, format, width)
    return jnp.where(((ids >= 0) & (ids < count))[..., None], rows.astype(dtype), 0)


def _kind(format: str | None, **_: object) -> str:
    return "dense" if format is None else "packed"


_op = Op(
    "embed",
    f"ids: ..., {weights.MATRIX}",
    _reference,
    kernels={"cuda": Kernel(kind=_kind, adapt=weights.in_rows)},
)


@public
def embed(
    weight: weights.Weight,
    ids: ArrayLike,
    *,
    dtype: DTypeLike = jnp.float32,
    implementation: str | None = None,
) -> Array:
    """Looks up rows of a table, and decodes only those.

    Args:
        weight: [vocabulary, d], dense or quantised.
        ids: Integers of any shape. One outside the table, a negative one too, gives zeros.
        dtype: That of the result, [*ids.shape, d].
        implementation: "xla", "native", or None for the fastest.
    """
    table = weights.checked("embed", weight, "vocabulary, d")
    return _op(
        ids=checks.integers("embed", "ids", ids),
        **weights.arguments(table),
        width=table.shape[-1],
        dtype=checks.float_dtype("embed", "dtype", dtype),
        implementation=implementation,
    )
