"""The keywords that `attention` and `paged_attention` share, as their ops take them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core import checks, export

Window = ArrayLike | tuple[ArrayLike, ArrayLike]

MAX_REACH = 2**31 - 1
KEPT = 2  # In place of `residual=True`, where only the backward kernel will read the residual.
OPERANDS = "alibi_slopes: n, sinks: n, traced_scale:, traced_left:"


def of_scores(
    op: str,
    query: Array,
    scale: ArrayLike | None,
    softcap: float | None,
    alibi_slopes: ArrayLike | None,
    sinks: ArrayLike | None,
) -> dict[str, Any]:
    dtype = checks.sum_dtype(query)
    per_head = {"alibi_slopes": alibi_slopes, "sinks": sinks}
    arguments: dict[str, Any] = {
        name: None if x is None else checks.floats(op, name, x).astype(dtype)
        for name, x in per_head.items()
    }
    arguments |= {"softcap": _softcap(op, softcap), "scale": None, "traced_scale": None}
    if scale is None:
        return arguments | {"scale": 1 / math.sqrt(max(query.shape[-1], 1))}
    if not isinstance(scale, jax.core.Tracer):
        return arguments | {"scale": checks.static_float(op, "scale", scale)}
    if scale.ndim or jnp.iscomplexobj(scale):
        raise TypeError(f"{op}: scale must be one real number, got {jax.typeof(scale)}")
    return arguments | {"traced_scale": scale.astype(dtype)}


def _softcap(op: str, softcap: float | None) -> float | None:
    if softcap is None:
        return None
    softcap = checks.static_float(op, "softcap", softcap)
    if not 0 < softcap < math.inf:
        raise ValueError(f"{op}: softcap must be positive and finite, got {softcap}")
    return softcap


def of_window(op: str, size: Window | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The left side and the right one. Each is an attribute, or if it is traced an operand."""
    is_pair = isinstance(size, tuple | list) or getattr(size, "ndim", 0) > 0
    sides: Any = size if is_pair else (size, size)
    problem = f"{op}: local_window_size must be one or two sizes of at least 0, got {size}"
    if len(sides) != 2:
        raise ValueError(problem)

    def side(name: str, reach: Any) -> dict[str, Any]:
        if size is None:
            return {name: None, f"traced_{name}": None}
        if export.is_symbolic(reach):
            reach = jnp.asarray(reach)
        if isinstance(reach, jax.core.Tracer):
            if reach.ndim:
                raise ValueError(problem)
            return {name: None, f"traced_{name}": checks.integers(op, "local_window_size", reach)}
        if (reach := checks.static_int(op, "local_window_size", reach)) < 0:
            raise ValueError(problem)
        return {name: min(reach, MAX_REACH), f"traced_{name}": None}

    return side("left", sides[0]), side("right", sides[1])


def reach(static: int | None, traced: Array | None) -> Array | int | None:
    """One side of the window, for a reference."""
    return static if traced is None else jnp.where(traced < 0, MAX_REACH, traced)


def for_reference(scale: float | None, traced_scale: Array | None, **others: Any) -> dict[str, Any]:
    """What `of_scores` gave, with one scale."""
    return {"scale": scale if traced_scale is None else traced_scale, **others}
