"""Attention, which for prompts goes to cuDNN, and the cache."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import native
from jaxops._core.dispatch import Kernel
from jaxops._ops import attention, attention_cudnn, kv_cache
from jaxops._ops.attention_reference import reference

_FEW_QUERIES = 16
_LENGTHS = "query_seq_lengths", "key_value_seq_lengths"


def _scratch(query: Array, kv_indices: Array | None, **arguments: Any) -> int:
    if arguments["key"] is None:
        key, value = arguments["cached_key"], arguments["cached_value"]
        kv_heads, capacity = key.shape[-3:-1]
    else:
        key, value = arguments["key"], arguments["value"]
        capacity, kv_heads = key.shape[-3:-1]
    *rows, queries, heads, key_dim = query.shape
    return native.scratch_bytes(
        "cuda",
        "attention",
        rows=math.prod(rows),
        queries=queries,
        heads=heads,
        kv_heads=kv_heads,
        key_dim=key_dim,
        value_dim=value.shape[-1],
        sparse=kv_indices is not None,
        candidates=capacity if kv_indices is None else kv_indices.shape[-1],
        narrow=key.dtype == value.dtype != jnp.float32,
    )


def _wins(query: Array, kv_indices: Array | None, **arguments: Any) -> bool:
    return query.shape[-3] <= _FEW_QUERIES or kv_indices is not None


def _cudnn_takes(head_dim: int) -> bool:
    if jax.default_backend() != "gpu":
        return False
    hopper = float(jax.local_devices()[0].compute_capability) >= 9
    return head_dim % 8 == 0 and head_dim <= (256 if hopper else 128)


def _flat_cudnn(**arguments: Any) -> Array:
    """cuDNN has one batch axis, where `vmap` makes several."""
    query = arguments["query"]
    rows = query.shape[:-3]

    def flat(x: Array, core_rank: int) -> Array:
        core = x.shape[x.ndim - core_rank :]
        return jnp.broadcast_to(x, rows + core).reshape(math.prod(rows), *core)

    folded = {name: flat(arguments[name], 3) for name in ("query", "key", "value")}
    folded |= {name: flat(arguments[name], 0) for name in _LENGTHS if arguments[name] is not None}
    if arguments[_LENGTHS[0]] is arguments[_LENGTHS[1]] is not None:
        folded[_LENGTHS[1]] = folded[_LENGTHS[0]]
    return attention_cudnn.attention(arguments | folded).reshape(query.shape)


def _as_if_equal_lengths(arguments: dict[str, Any]) -> dict[str, Any]:
    return arguments | {_LENGTHS[1]: arguments[_LENGTHS[0]]}


def _cudnn_if_equal_lengths(**arguments: Any) -> Array:
    """Its causal mask is right only for as many queries as keys, which here is known too late."""
    return lax.cond(
        jnp.all(arguments[_LENGTHS[0]] == arguments[_LENGTHS[1]]),
        lambda: _flat_cudnn(**_as_if_equal_lengths(arguments)),
        lambda: reference(**arguments),
    )


def _substitute(**arguments: Any) -> Callable[..., Array] | None:
    query = arguments["query"]
    if not _cudnn_takes(query.shape[-1]):
        return None
    if attention_cudnn.misfit(arguments) is None:
        return _flat_cudnn
    padded = all(arguments[name] is not None for name in _LENGTHS)
    if padded and attention_cudnn.misfit(_as_if_equal_lengths(arguments)) is None:
        return _cudnn_if_equal_lengths
    return None


CUDA = {
    attention._op: Kernel(preferred=_wins, substitute=_substitute, scratch=_scratch),
    kv_cache._op: Kernel(),
}
