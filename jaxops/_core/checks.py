"""Turns users' arguments into arrays, with errors that name the op and the argument."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

FLOATS = tuple(map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))
_INT32 = np.iinfo(np.int32)
_TOO_WIDE = "holds an integer too large for JAX, which has 32 bits unless jax_enable_x64 is set"


def array(op: str, name: str, value: Any) -> Array:
    if isinstance(value, jax.Array):
        return value
    try:
        x = jnp.asarray(value)
    except OverflowError as error:
        raise ValueError(f"{op}: {name} {_TOO_WIDE}") from error
    except (TypeError, ValueError) as error:
        raise TypeError(f"{op}: {name} must be an array, got {type(value).__name__}") from error
    if jnp.issubdtype(x.dtype, jnp.integer):
        # JAX wraps NumPy's 64 bits to 32 without a word.
        wide = (leaf for leaf in jax.tree.leaves(value) if not isinstance(leaf, jax.Array))
        if not all(np.all(np.asarray(leaf).astype(x.dtype) == leaf) for leaf in wide):
            raise ValueError(f"{op}: {name} {_TOO_WIDE}")
    return x


def float_dtype(op: str, name: str, dtype: DTypeLike) -> np.dtype:
    if dtype not in FLOATS:
        raise TypeError(
            f"{op}: {name} must be float32, bfloat16, float16 or float64, "
            f"got {getattr(dtype, '__name__', dtype)}"
        )
    return jax.dtypes.canonicalize_dtype(dtype)


def floats(op: str, name: str, value: Any) -> Array:
    x = array(op, name, value)
    float_dtype(op, name, x.dtype)
    return x


def given_floats(op: str, **values: Any) -> dict[str, Array]:
    """Those that are not None, by their names."""
    return {name: floats(op, name, x) for name, x in values.items() if x is not None}


def integers(op: str, name: str, value: Any) -> Array:
    """`value` as int32, saturating: a plain cast would wrap a huge index onto a valid one."""
    x: Any
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        x = array(op, name, value)
    else:
        # NumPy keeps the 64 bits that JAX would drop, and holds wider Python ints as objects.
        x = np.asarray(value)
        if x.size == 0 or (x.dtype == object and all(isinstance(i, int) for i in x.flat)):
            x = np.array(np.clip(x, _INT32.min, _INT32.max), np.int32)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{op}: {name} must hold integers, got {x.dtype}")
    limits = jnp.iinfo(x.dtype)
    if limits.max > _INT32.max:
        x = x.clip(x.dtype.type(max(limits.min, _INT32.min)), x.dtype.type(_INT32.max))
    return jnp.asarray(x.astype(np.int32))


def shape(op: str, name: str, found: tuple[int, ...], *sizes: Any, **named: Any) -> None:
    """`found` must be the `sizes`, where a string stands for any, and then the `named` ones."""
    expected = (*sizes, *named.values())
    pairs = zip(expected, found, strict=False)
    if len(found) != len(expected) or any(not isinstance(n, str) and n != m for n, m in pairs):
        words = [*map(str, sizes), *(f"{dim}={n}" for dim, n in named.items())]
        raise ValueError(f"{op}: {name} must have shape [{', '.join(words)}], got {list(found)}")


def static_int(op: str, name: str, value: Any) -> int:
    """An integer that shapes the program, and so cannot be traced."""
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{op}: {name} must be a Python integer, got {value!r}") from None


def size(op: str, name: str, value: Any) -> Any:
    """The size of an axis: a Python integer, or under `jax.export` a symbolic one."""
    return value if jax.export.is_symbolic_dim(value) else static_int(op, name, value)


def static_float(op: str, name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{op}: {name} must be a Python number, got {value!r}") from None


def count_rows(x: Array, core_rank: int = 1) -> int:
    return math.prod(x.shape[: x.ndim - core_rank])


def sum_dtype(*arrays: Array) -> np.dtype:
    """The dtype to compute in: float32, or float64 when an input is."""
    wide = any(x.dtype == jnp.float64 for x in arrays)
    return jnp.dtype(jnp.float64 if wide else jnp.float32)
