"""The product of a mixture of experts, in which each row chooses its weight."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.dispatch import Kernel
from jaxops._core.op import Op, public
from jaxops._ops import linear
from jaxops._quant import weights

_MAX_TILE = 128


def reference(
    x: Array,
    experts: Array,
    weight: Array,
    scale: Array | None,
    format: str | None,
    banded: bool = False,
    exact: bool = False,
    **_: object,
) -> Array:
    """Sorts the rows into tiles of one expert each, so the work follows the rows chosen."""
    (count, out), rows, width = weight.shape[:2], experts.size, x.shape[-1]
    if count == 0 or rows == 0:
        return jnp.zeros((*experts.shape, out), x.dtype)
    tile = min(max(rows // count, 1), _MAX_TILE)
    tiles = min(rows // tile + count, rows)

    chosen = experts.reshape(rows, 1) == jnp.arange(count)[None]
    tiles_of = -(-chosen.sum(0) // tile)
    ends = jnp.cumsum(tiles_of)
    places = ((ends - tiles_of) * tile)[None] + jnp.cumsum(chosen, 0) - 1
    place = jnp.where(chosen.any(1), jnp.sum(places * chosen, 1), tiles * tile)
    tiled = (
        jnp.zeros((tiles * tile, width), x.dtype).at[place].set(x.reshape(rows, width), mode="drop")
    )

    @jax.checkpoint
    def multiply(tile_and_expert: tuple[Array, Array]) -> Array:
        part, expert = tile_and_expert
        scales = None if scale is None else lax.dynamic_index_in_dim(scale, expert, keepdims=False)
        matrix = lax.dynamic_index_in_dim(weight, expert, keepdims=False)
        # In float32, since XLA copies a whole bfloat16 buffer to update a part of it on CPUs.
        return linear.sums(part, matrix, scales, format, banded, exact)

    owners = jnp.sum(jnp.arange(tiles)[:, None] >= ends[None], 1)
    y = lax.map(multiply, (tiled.reshape(tiles, tile, width), owners)).reshape(tiles * tile, out)
    return y.at[place].get(mode="fill", fill_value=0).reshape(*experts.shape, out).astype(x.dtype)


def _kind(x: Array, weight: Array, format: str | None, exact: bool, **_: object) -> str:
    is_rounded = format is not None and not exact
    return f"{'packed' if is_rounded else 'dense'}, {linear.rows_for_each_matrix(x, weight)}"


_op = Op(
    "expert_linear",
    "x: ... i, experts: ..., weight: n o b, scale: n? o?, grid: g e",
    reference,
    kernels={"cuda": Kernel(kind=_kind, scratch=linear.scratch)},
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
        x: [..., k, in]. The result is [..., k, out], in its dtype.
        weight: [experts, out, in], quantised or of any float dtype.
        experts: Integers [..., k]. One that names no expert, a negative one too, gives zeros.
        exact: As for `linear`.
        implementation: "xla", "native", or None for the fastest.
    """
    op = "expert_linear"
    x, matrices = checks.floats(op, "x", x), weights.checked(op, weight, "experts, out, in")
    linear.check_width(op, x, matrices.shape)
    return _op(
        x=x,
        experts=checks.integers(op, "experts", experts),
        **weights.arguments(matrices),
        exact=bool(exact),
        implementation=implementation,
    )
