"""The kinds of call and the scratch of the CUDA kernels for `attention` and `paged_attention`."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._core import checks, native
from jaxops._core.dispatch import Kernel, Substitute
from jaxops._ops import attention_cudnn, pages

_FEW_QUERIES = 16


def _store(key: Array) -> str:
    return {1: "int8", 2: "16-bit"}.get(key.dtype.itemsize, "float32")


def _kind(query: Array, key: Array | None, kv_indices: Array | None, **others: Any) -> str:
    store = _store(others["cached_key"] if key is None else key)
    if kv_indices is not None:
        return f"sparse, {store}"
    if query.shape[-3] <= _FEW_QUERIES:
        return f"decoding, {store}"
    return f"prompt, {store}" + " arrays" * (key is not None and store == "16-bit")


def _paged_kind(query: Array, cached_key: Array, kv_lengths: Array, **_: Any) -> str:
    return f"{pages.use(query, kv_lengths)}, {_store(cached_key)}"


def _scratch_bytes(kernel: str, query: Array, key: Array, value: Array, **sizes: int) -> int:
    queries, heads, key_dim = query.shape[-3:]
    return native.scratch_bytes(
        "cuda",
        kernel,
        rows=checks.count_rows(query, 3),
        queries=queries,
        heads=heads,
        key_dim=key_dim,
        value_dim=value.shape[-1],
        narrow=key.dtype == value.dtype != jnp.float32,
        **sizes,
    )


def _scratch(query: Array, kv_indices: Array | None, **others: Any) -> int:
    if others["key"] is None:
        key, value = others["cached_key"], others["cached_value"]
        kv_heads, capacity = key.shape[-3:-1]
    else:
        key, value = others["key"], others["value"]
        capacity, kv_heads = key.shape[-3:-1]
    candidates = capacity if kv_indices is None else kv_indices.shape[-1]
    sizes = {"kv_heads": kv_heads, "sparse": kv_indices is not None, "candidates": candidates}
    return _scratch_bytes("attention", query, key, value, **sizes)


def _paged_scratch(
    query: Array, cached_key: Array, cached_value: Array, page_indices: Array, **_: Any
) -> int:
    (kv_heads, page_size), (sequences, columns) = cached_key.shape[-3:-1], page_indices.shape[-2:]
    sizes = {"kv_heads": kv_heads, "sparse": False, "candidates": columns * page_size}
    return _scratch_bytes(
        "paged_attention", query, cached_key, cached_value, sequences=sequences, **sizes
    )


_CUDNN = Substitute(
    attention_cudnn.attend,
    attention_cudnn.misfit,
    functools.partial(attention_cudnn.attend, even=True),
)
KERNEL = Kernel(kind=_kind, substitutes={"cudnn": _CUDNN}, scratch=_scratch)
PAGED_KERNEL = Kernel(kind=_paged_kind, scratch=_paged_scratch)
