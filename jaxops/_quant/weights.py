"""A dense or quantised weight as the operands of an op, and back to values in its reference."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._quant import formats, interleaving
from jaxops._quant.array import QuantizedArray

Weight = ArrayLike | QuantizedArray

# Parts of signatures. The bytes come as `weight`, or as `row_groups` if they are interleaved.
MATRIX = "weight: o b, row_groups: r words turn, scale: o?, grid: g e"
STACK = "weight: n o b, row_groups: n r words turn, scale: n? o?, grid: g e"
OUTPUT_ROWS = "o r"


def unwrapped(weight: Any) -> Any:
    """What a wrapper such as `nnx.Param` holds, which JAX itself finds only if it is an array."""
    is_wrapper = not isinstance(weight, Array) and hasattr(weight, "__jax_array__")
    return weight.__jax_array__() if is_wrapper else weight


def checked(op: str, weight: Weight, axes: str) -> Array | QuantizedArray:
    """`axes` names the dimensions that it must have, as in "out, in"."""
    weight = unwrapped(weight)
    found = weight if isinstance(weight, QuantizedArray) else checks.floats(op, "weight", weight)
    checks.shape(op, "weight", found.shape, *axes.split(", "))
    return found


def arguments(weight: Array | QuantizedArray) -> dict[str, Any]:
    """Those operands, where `scale` has an axis for each but the last, and `format`."""
    if not isinstance(weight, QuantizedArray):
        return {"weight": weight, "format": None}
    scale, grid = weight.global_scale, formats.FORMATS[weight.format].grid
    if scale is not None:
        # A quantised weight is a constant, and one step of an optimiser would dwarf its scale.
        scale = lax.stop_gradient(scale).astype(jnp.float32)
        scale = lax.expand_dims(scale, range(scale.ndim, weight.ndim - 1))
    return {
        "row_groups" if weight._interleaved else "weight": weight._data,
        "scale": scale,
        "grid": None if grid is None else jnp.asarray(grid.packed),
        "format": weight.format,
    }


def in_rows(weight: Array | None, row_groups: Array | None, **others: Any) -> dict[str, Any]:
    """The arguments for a GPU's kernel, which may be given a weight that was repacked for a CPU."""
    return {"weight": weight if row_groups is None else interleaving.to_rows(row_groups), **others}


def values(weight: Array, scale: Array | None, format: str | None, width: int) -> Array:
    """Rows of those operands, as float32 unless they are dense."""
    if format is None:
        return weight
    decoded = formats.FORMATS[format].decode(weight)[..., :width]
    return decoded if scale is None else decoded * scale[..., None]
