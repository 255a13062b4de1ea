"""The k largest or smallest entries along an axis."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks, native
from jaxops._core.dispatch import Kernel, few_or_many
from jaxops._core.export import at_most
from jaxops._core.op import Op, public
from jaxops._ops import top_k_sharded

_KERNEL_DTYPES = {"float32", "bfloat16", "float16"} | {
    f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}


def _flip_negatives(bits: Array) -> Array:
    """Maps a float's bits to an integer of the same order, and back."""
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def order_keys(x: Array) -> Array:
    """Signed integers in the total order of `x`."""
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    if x.dtype.name not in _KERNEL_DTYPES and x.dtype.itemsize == 1:
        x = x.astype(jnp.float32 if is_float else jnp.int8)
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))
    if is_float:
        return _flip_negatives(bits)
    return bits ^ jnp.iinfo(bits.dtype).min if jnp.issubdtype(x.dtype, np.unsignedinteger) else bits


def _merge_bfloat16_nans(keys: Array) -> Array:
    """On the CPU, the `lax.top_k` of jax 0.10.2 sees only the sign of a bfloat16 NaN."""
    past_infinity = 0x7F81
    return keys.clip(~past_infinity, past_infinity)


def _positions_of_largest(keys: Array, k: int) -> Array:
    """XLA's CPU backend selects float32 directly, but sorts whole rows of any other dtype."""

    def directly(keys: Array) -> Array:
        return lax.top_k(keys, k)[1]

    def as_float_bits(keys: Array) -> Array:
        return directly(lax.bitcast_convert_type(_flip_negatives(keys), jnp.float32))

    if keys.dtype.itemsize < 4:
        return directly(keys.astype(jnp.float32))
    if keys.dtype.itemsize == 4:
        return lax.platform_dependent(keys, cpu=as_float_bits, default=directly)
    return directly(keys)


def _worst(dtype: np.dtype, largest: bool) -> np.ndarray:
    limits: Any = jnp.iinfo(dtype) if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo(dtype)
    infinity = np.float32(-np.inf if largest else np.inf)
    if jnp.issubdtype(dtype, jnp.floating) and np.isinf(infinity.astype(dtype)):
        return np.array(infinity, dtype)
    return np.array(limits.min if largest else limits.max, dtype)


def _take(x: Array, indices: Array, fill: np.ndarray) -> Array:
    """The entries at `indices`, and `fill` where those are -1."""
    return jnp.take_along_axis(
        x, jnp.where(indices < 0, x.shape[-1], indices), -1, mode="fill", fill_value=fill.item()
    )


def _reference(
    x: Array, lengths: Array | None, k: int, largest: bool, sorted: bool
) -> tuple[Array, Array]:
    keys = order_keys(lax.stop_gradient(x))
    if x.dtype == jnp.bfloat16:
        keys = lax.platform_dependent(keys, cpu=_merge_bfloat16_nans, default=lambda keys: keys)
    keys = keys if largest else ~keys
    if lengths is None:
        indices = _positions_of_largest(keys, k)
    else:
        # Padding loses its ties with real entries, whose indices are lower.
        real = jnp.arange(x.shape[-1], dtype=jnp.int32) < lengths[..., None]
        indices = _positions_of_largest(jnp.where(real, keys, jnp.iinfo(keys.dtype).min), k)
        indices = jnp.where(indices < lengths[..., None], indices, -1)
    return _take(x, indices, _worst(x.dtype, largest)), indices


def _replay(results: tuple[Array, Array], x: Array, largest: bool, **_: Any) -> tuple[Array, Array]:
    return _take(x, results[1], _worst(x.dtype, largest)), results[1]


def _misfit(x: Array, **_: Any) -> str | None:
    return None if x.dtype.name in _KERNEL_DTYPES else f"{x.dtype} runs on 'xla' only"


def _kind(x: Array, k: int, **_: Any) -> str:
    sizes = f"{'short' if x.shape[-1] <= 1024 else 'long'} rows, {'small' if k <= 256 else 'large'}"
    return f"{sizes} k, {few_or_many(checks.count_rows(x))}"


def _on_gpu(platform: str) -> Kernel:
    def scratch(x: Array, k: int, sorted: bool, **_: Any) -> int:
        sizes = {"rows": checks.count_rows(x), "n": x.shape[-1], "itemsize": x.dtype.itemsize}
        return native.scratch_bytes(platform, "top_k", k=k, sorted=sorted, **sizes)

    return Kernel(misfit=_misfit, kind=_kind, scratch=scratch)


_op = Op(
    "top_k",
    "x: ... n, lengths: ...?",
    _reference,
    kernels={"cpu": Kernel(misfit=_misfit), "cuda": _on_gpu("cuda"), "rocm": _on_gpu("rocm")},
    replay=_replay,
)


@public
def top_k(
    x: ArrayLike,
    k: int,
    *,
    axis: int = -1,
    largest: bool = True,
    sorted: bool = True,
    lengths: ArrayLike | None = None,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """Returns the `k` best values along `axis`, and their int32 indices.

    With the defaults this is `jax.lax.top_k`, bit for bit. Floats are in their total order,
    NaN > inf > 0 > -0 > -inf > -NaN, and equal values come lowest index first.

    Args:
        x: Of any float or integer dtype.
        k: From 0 to the length of the axis.
        axis: The axis to select along, which has length `k` in the results.
        largest: False selects the smallest values, smallest first.
        sorted: False returns the same entries in any repeatable order, which is faster.
        lengths: One per row, so broadcastable to the shape of `x` without `axis`. A row is only
            its first `lengths` entries, and costs no more than those. Places that are left over
            come last, with index -1 and the worst value: an infinity, or the dtype's limit.
        implementation: "xla", "native", or None for the fastest.
    """
    x = checks.array("top_k", "x", x)
    if not (jnp.issubdtype(x.dtype, jnp.floating) or jnp.issubdtype(x.dtype, jnp.integer)):
        raise TypeError(f"top_k: x must hold floats or integers, got {x.dtype}")
    k, axis = checks.static_int("top_k", "k", k), checks.static_int("top_k", "axis", axis)
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"top_k: axis must be an axis of x {list(x.shape)}, got {axis}")
    if k < 0 or not at_most(k, x.shape[axis]):
        raise ValueError(f"top_k: k must be from 0 to the axis's length {x.shape[axis]}, got {k}")
    if at_most(2**31, x.shape[axis]):
        raise ValueError(f"top_k: x must have an axis that int32 can index, got {x.shape[axis]}")
    results = top_k_sharded.select(
        _op,
        x=jnp.moveaxis(x, axis, -1),
        lengths=None if lengths is None else checks.integers("top_k", "lengths", lengths),
        k=k,
        largest=bool(largest),
        sorted=bool(sorted),
        implementation=implementation,
    )
    return jax.tree.map(lambda y: jnp.moveaxis(y, -1, axis), results)
