"""NumPy's indexing, for an array whose last axis is packed."""

from typing import Any

import jax.numpy as jnp
import numpy as np

Index = tuple[Any, ...]
ALL = slice(None)


def is_all(entry: Any) -> bool:
    return isinstance(entry, slice) and entry == ALL


def _axes(entry: Any) -> int:
    if entry is None or entry is ...:
        return 0
    return entry.ndim if getattr(entry, "dtype", None) == jnp.bool_ else 1


def of_leading_axes(index: Any, shape: tuple[int, ...]) -> Index:
    """`index`, spelt out for every axis but the last, which it must leave whole."""
    given = index if isinstance(index, tuple) else (index,)
    entries = [np.asarray(x) if isinstance(x, list | bool) else x for x in given]
    at = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
    missing = len(shape) - sum(map(_axes, entries))
    if missing < 0:
        raise IndexError(f"QuantizedArray: too many indices for shape {list(shape)}")
    entries[at : at + 1] = [ALL] * missing
    if not is_all(entries.pop()):
        raise IndexError(
            "QuantizedArray: the last axis is packed, and cannot be indexed; dequantize it first"
        )
    for i, entry in enumerate(entries):
        axis = sum(map(_axes, entries[:i]))
        # JAX would give the nearest row.
        if isinstance(entry, int | np.integer) and not -shape[axis] <= entry < shape[axis]:
            raise IndexError(
                f"QuantizedArray: index {entry} is outside axis {axis} of {list(shape)}"
            )
    return tuple(entries)


def in_units(entry: Any, size: int, unit: int) -> slice | None:
    """The same entry for an axis that counts whole units, if it is a slice of those."""
    if not isinstance(entry, slice):
        return None
    start, stop, step = entry.indices(size)
    is_whole = step == 1 and start % unit == 0 and stop % unit == 0
    return slice(start // unit, stop // unit) if is_whole else None
