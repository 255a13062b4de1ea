"""`attention` through cuDNN, for the calls on which that has the documented behaviour."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import native
from jaxops._core.rows import where
from jaxops._ops.attention_reference import reference
from jaxops._ops.attention_settings import KEPT

_LENGTHS = "query_seq_lengths", "key_value_seq_lengths"
_UNSUPPORTED = {
    "cached_key": "it does not read a KVCache; pass `cache.read()` and `cache.lengths`",
    "kv_indices": "it takes no kv_indices",
    "query_segment_ids": "it takes no segment_ids",
    "alibi_slopes": "it takes no alibi_slopes",
    "sinks": "it takes no sinks",
    "traced_scale": "its scale cannot be traced",
    "traced_left": "its local_window_size cannot be traced",
    "traced_right": "its local_window_size cannot be traced",
    "softcap": "it takes no softcap",
    "bias": "it takes no bias, since a query with no key left would not give zeros",
    "mask": "it takes no mask, since a query with no key left would not give zeros",
}


def check(**arguments: Any) -> None:
    """For a caller who names cuDNN, and so must not get plain JAX in its place."""
    if reason := _misfit(arguments):
        raise ValueError(f"attention: implementation='cudnn' cannot run: {reason}")


def misfit(**arguments: Any) -> str | None:
    """Why `attend` cannot run the op with these operands and attributes, or None if it can."""
    return _misfit(_as_if_equal_lengths(arguments))


def attend(even: bool = False, **arguments: Any) -> Any:
    """With `even` it pads the sequences to even lengths, which JAX needs to differentiate cuDNN."""
    if arguments["residual"] == KEPT:  # cuDNN's backward pass makes its own.
        out = attend(even, **arguments | {"residual": False})
        return out, jnp.zeros_like(out, jnp.float32, out.shape[:-1])
    if _misfit(arguments) is None:
        return _attend_rows(arguments, even)
    # Its causal mask is right only for as many queries as keys, which is known too late.
    return lax.cond(
        jnp.all(arguments[_LENGTHS[0]] == arguments[_LENGTHS[1]]),
        lambda: _attend_rows(_as_if_equal_lengths(arguments), even),
        lambda: reference(**arguments),
    )


def _as_if_equal_lengths(arguments: dict[str, Any]) -> dict[str, Any]:
    if any(arguments[name] is None for name in _LENGTHS):
        return arguments
    return arguments | {_LENGTHS[1]: arguments[_LENGTHS[0]]}


def _largest_head() -> int:
    capabilities = [float(device.compute_capability) for device in native.devices("cuda")]
    return 256 if min(capabilities, default=0) >= 9 else 128


def _misfit(arguments: dict[str, Any]) -> str | None:
    for name, reason in _UNSUPPORTED.items():
        if arguments.get(name) is not None:
            return reason
    query, key, value = arguments["query"], arguments["key"], arguments["value"]
    if (
        query.dtype not in (jnp.bfloat16, jnp.float16)
        or not query.dtype == key.dtype == value.dtype
    ):
        return (
            "query, key and value must all be bfloat16 or all float16, "
            f"got {query.dtype}, {key.dtype} and {value.dtype}"
        )
    if value.shape[-1] != key.shape[-1]:
        return f"values must be as wide as keys, got {value.shape[-1]} and {key.shape[-1]}"
    if key.shape[-1] % 8 or key.shape[-1] > _largest_head():
        return f"heads must be a multiple of 8 wide, up to {_largest_head()}; got {key.shape[-1]}"
    if arguments["residual"] not in (False, KEPT):
        return "JAX would round its residual to 16 bits"
    left, right = arguments["left"], arguments["right"]
    if right not in (None, 0) or (left is not None and right is None):
        return "a window must end at the query"
    if right is not None and not (_aligned(arguments) or _sees_every_key(arguments)):
        return (
            "its causal mask starts at the first key, so there must be as many queries as keys, "
            "and no key lengths or one array for both lengths"
        )
    return None


def _aligned(arguments: dict[str, Any]) -> bool:
    """Whether query i is known to sit at position i."""
    same_size = arguments["query"].shape[-3] == arguments["key"].shape[-3]
    key_lengths = arguments["key_value_seq_lengths"]
    return same_size and (key_lengths is None or key_lengths is arguments["query_seq_lengths"])


def _sees_every_key(arguments: dict[str, Any]) -> bool:
    return arguments["query"].shape[-3] == 1 and arguments["left"] is None


def _attend_rows(arguments: dict[str, Any], even: bool) -> Array:
    """cuDNN has one batch axis, where `vmap` makes several."""
    query = arguments["query"]
    rows = query.shape[:-3]

    def flat(x: Array, core_rank: int) -> Array:
        core = x.shape[x.ndim - core_rank :]
        return jnp.broadcast_to(x, rows + core).reshape(math.prod(rows), *core)

    folded = {name: flat(arguments[name], 3) for name in ("query", "key", "value")}
    folded |= {name: flat(arguments[name], 0) for name in _LENGTHS if arguments[name] is not None}
    return _attend_batch(arguments | folded, even).reshape(query.shape)


def _attend_batch(arguments: dict[str, Any], even: bool) -> Array:
    query, key, value = arguments["query"], arguments["key"], arguments["value"]
    if query.size == 0 or key.size == 0:
        return jnp.zeros_like(query)
    left = arguments["left"]
    settings = {
        "scale": arguments["scale"],
        "is_causal": arguments["right"] is not None and not _sees_every_key(arguments),
        "local_window_size": None if left is None or left >= key.shape[-3] else (left, 0),
        "implementation": "cudnn",
    }
    spare = [x.shape[-3] % 2 if even else 0 for x in (query, key)]
    if not any(spare) and all(arguments[name] is None for name in _LENGTHS):
        return jax.nn.dot_product_attention(query, key, value, **settings)

    def prepared(x: Array, lengths: Array, spare: int) -> Array:
        return jnp.pad(_without_padding(x, lengths), [(0, 0), (0, spare), (0, 0), (0, 0)])

    query_lengths = _clamped(arguments["query_seq_lengths"], query)
    key_lengths = _clamped(arguments["key_value_seq_lengths"], key)
    # cuDNN multiplies padding by zero, which keeps a NaN, and it needs a token in every row.
    out = jax.nn.dot_product_attention(
        prepared(query, query_lengths, spare[0]),
        prepared(key, key_lengths, spare[1]),
        prepared(value, key_lengths, spare[1]),
        query_seq_lengths=jnp.maximum(query_lengths, 1),
        key_value_seq_lengths=jnp.maximum(key_lengths, 1),
        **settings,
    )
    return _without_padding(out[:, : query.shape[1]], jnp.where(key_lengths > 0, query_lengths, 0))


def _clamped(lengths: Array | None, x: Array) -> Array:
    size = x.shape[-3]
    return jnp.full(x.shape[:-3], size if lengths is None else lengths.clip(0, size), jnp.int32)


def _without_padding(x: Array, lengths: Array) -> Array:
    return where(jnp.arange(x.shape[-3]) < lengths[..., None], x)
