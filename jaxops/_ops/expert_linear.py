"""The product of a mixture of experts, in which each row chooses its weight."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks, native
from jaxops._core.dispatch import Kernel
from jaxops._core.export import positive
from jaxops._core.op import Op, public
from jaxops._ops import linear
from jaxops._quant import weights
from jaxops._quant.interleaving import GROUP_ROWS

_MAX_TILE = 128


def _reference(
    experts: Array,
    x: Array,
    weight: Array,
    row_groups: Array | None,
    scale: Array | None,
    grid: Array | None,
    format: str | None,
    exact: bool,
) -> Array:
    """Sorts the rows into tiles of one expert each, so the work follows the rows chosen."""
    stored, unit = (weight, 1) if row_groups is None else (row_groups, GROUP_ROWS)
    count, out, rows, width = len(stored), stored.shape[1] * unit, experts.size, x.shape[-1]
    if count == 0 or rows == 0:
        return jnp.zeros((*experts.shape, out), x.dtype)
    tile = jax.core.min_dim(positive(rows // count), _MAX_TILE)
    tiles = positive(jax.core.min_dim(rows // tile + count, rows))

    chosen = experts.reshape(rows, 1) == jnp.arange(count)[None]
    tiles_of = -(-chosen.sum(0) // tile)
    ends = jnp.cumsum(tiles_of)
    places = ((ends - tiles_of) * tile)[None] + jnp.cumsum(chosen, 0) - 1
    place = jnp.where(chosen.any(1), jnp.sum(places * chosen, 1), tiles * tile)
    x = jnp.broadcast_to(x, (*experts.shape, width)).reshape(rows, width)
    tiled = jnp.zeros((tiles * tile, width), x.dtype).at[place].set(x, mode="drop")

    @jax.checkpoint
    def multiply(tile_and_expert: tuple[Array, Array]) -> Array:
        part, expert = tile_and_expert
        scales = None if scale is None else lax.dynamic_index_in_dim(scale, expert, keepdims=False)
        matrix = lax.dynamic_index_in_dim(stored, expert, keepdims=False)
        # In float32, since XLA copies a whole bfloat16 buffer to update a part of it on CPUs.
        return linear.sums(part, matrix, scales, format, exact)

    owners = jnp.sum(jnp.arange(tiles)[:, None] >= ends[None], 1)
    y = lax.map(multiply, (tiled.reshape(tiles, tile, width), owners)).reshape(tiles * tile, out)
    return y.at[place].get(mode="fill", fill_value=0).reshape(*experts.shape, out).astype(x.dtype)


def _kind(experts: Array, format: str | None, exact: bool, **weight: Any) -> str:
    storage = "packed" if format is not None and not exact else "dense"
    return f"{storage}, {linear.rows_for_each_matrix(experts.size, **weight)}"


def _scratch(experts: Array, x: Array, **_: object) -> int:
    return native.scratch_bytes("cuda", "linear", rows=experts.size, width=x.shape[-1])


_op = Op(
    "expert_linear",
    f"experts: ..., x: ...? i, {weights.STACK} -> o",
    _reference,
    split=weights.OUTPUT_ROWS,
    kernels={"cuda": Kernel(kind=_kind, scratch=_scratch, adapt=weights.in_rows)},
    backward=linear.BACKWARD,
)


@public
def expert_linear(
    x: ArrayLike,
    weight: weights.Weight,
    experts: ArrayLike,
    *,
    exact: bool = False,
    implementation: str | None = None,
) -> Array:
    """`linear`, with the weight that each row names. Only the named experts' weights are read.

    Args:
        x: [..., k, in], or [..., 1, in] for an input that the k experts share. The result is
            [..., k, out], in its dtype.
        weight: [experts, out, in], quantised or of any float dtype.
        experts: Integers [..., k]. One that names no expert, a negative one too, gives zeros.
        exact: As for `linear`.
        implementation: "xla", "native", or None for the fastest.
    """
    op = "expert_linear"
    x, matrices = checks.floats(op, "x", x), weights.checked(op, weight, "experts, out, in")
    linear.check_width(op, x, matrices.shape)
    experts, rows = checks.integers(op, "experts", experts), x.shape[:-1]
    expected = (*rows[:-1], "k") if rows[-1:] == (1,) else rows
    checks.shape(op, "experts", experts.shape, *expected)
    return _op(
        experts=experts,
        x=x,
        **weights.arguments(matrices),
        exact=bool(exact),
        implementation=implementation,
    )
