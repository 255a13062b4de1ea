"""Attention with 32 query and 8 KV heads of 128, beside cuDNN, and the caches."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from bench.case import OURS, Case
from bench.gpu.runs import device_run, normal, ours_and_plain

_HEADS, _KV_HEADS, _DIM, _PAGE = 32, 8, 128, 16
_causal = functools.partial(jaxops.attention, is_causal=True)


def _inputs(batch: int, queries: int, keys: int) -> tuple[Array, ...]:
    shapes = (queries, _HEADS), (keys, _KV_HEADS), (keys, _KV_HEADS)
    return tuple(normal(batch, *s, _DIM, dtype=jnp.bfloat16, seed=i) for i, s in enumerate(shapes))


def _cached(batch: int, queries: int, keys: int, dtype: str) -> tuple[Any, ...]:
    query, key, value = _inputs(batch, queries, keys)
    return query, jaxops.KVCache.create(batch, keys, _KV_HEADS, _DIM, dtype=dtype).append(
        key, value
    )


def _on_a_cache(batch: int, queries: int, keys: int, dtype: str = "bfloat16") -> Case:
    contenders = ours_and_plain(_causal, lambda: _cached(batch, queries, keys, dtype))
    if queries == 1:
        cudnn = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
        contenders["cuDNN, bfloat16"] = lambda: device_run(cudnn, *_inputs(batch, 1, keys))
    size = 2 * batch * keys * _KV_HEADS * _DIM * jnp.dtype(dtype).itemsize
    name = f"attention B={batch} T={queries} S={keys}, {dtype} cache"
    return Case(name, contenders, bytes=size * (queries == 1), tolerance=0.03)


def _sparse(batch: int, keys: int, count: int) -> Case:
    def attend(query: Array, cache: jaxops.KVCache, indices: Array) -> Array:
        return jaxops.attention(query, cache, kv_indices=indices)

    def arguments() -> tuple[Any, ...]:
        return *_cached(batch, 1, keys, "bfloat16"), jaxops.top_k(normal(batch, 1, keys), count)[1]

    name = f"attention B={batch} T=1, {count} of S={keys}"
    return Case(name, ours_and_plain(attend, arguments), tolerance=0.01)


def _prefill(batch: int, tokens: int) -> Case:
    arguments = functools.partial(_inputs, batch, tokens, tokens)
    cudnn = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    contenders = {
        OURS: lambda: device_run(_causal, *arguments()),
        "cuDNN": lambda: device_run(cudnn, *arguments()),
    }
    return Case(f"attention B={batch} T=S={tokens}, causal", contenders, tolerance=0.01)


def _segments(count: int, tokens: int) -> Case:
    def packed(*arrays: Array) -> Array:
        return _causal(*arrays, segment_ids=jnp.arange(count * tokens)[None] // tokens)

    def apart(*arrays: Array) -> Array:
        rows = (x.reshape(count, tokens, *x.shape[2:]) for x in arrays)
        return _causal(*rows).reshape(arrays[0].shape)

    arguments = functools.partial(_inputs, 1, count * tokens, count * tokens)
    contenders = ours_and_plain(packed, arguments)
    contenders["as rows"] = ours_and_plain(apart, arguments)[OURS]
    return Case(f"attention, {count} segments of {tokens}", contenders, tolerance=0.01)


def _in_pages(batch: int, queries: int, keys: int, dtype: str) -> tuple[Any, ...]:
    """The same as `_cached`, in shuffled pages."""
    query, key, value = (x.reshape(-1, *x.shape[2:]) for x in _inputs(batch, queries, keys))
    table = jax.random.permutation(jax.random.key(0), batch * keys // _PAGE).reshape(batch, -1)
    lengths, sequences = jnp.full(batch, keys), jnp.arange(batch + 1)
    pool = jaxops.PagedKVCache.create(table.size, _PAGE, _KV_HEADS, _DIM, dtype=dtype)
    pool = pool.write(key, value, table, lengths, sequences * keys)
    return query, pool, table, lengths, sequences * queries


def _paged(batch: int, queries: int, keys: int, dtype: str = "bfloat16") -> Case:
    def attend(*arguments: Any) -> Array:
        return jaxops.paged_attention(*arguments).reshape(batch, queries, _HEADS, _DIM)

    contenders = ours_and_plain(attend, lambda: _in_pages(batch, queries, keys, dtype))
    unpaged = _on_a_cache(batch, queries, keys, dtype)
    contenders["attention"] = unpaged.contenders[OURS]
    return dataclasses.replace(unpaged, name=f"paged_{unpaged.name}", contenders=contenders)


def _write(batch: int, tokens: int, dtype: str) -> Case:
    def write(pool: jaxops.PagedKVCache, *others: Any) -> tuple[jaxops.PagedKVCache]:
        return (pool.write(*others),)

    def arguments() -> tuple[Any, ...]:
        query, pool, *table = _in_pages(batch, tokens, 1024, dtype)
        return pool, query[:, :_KV_HEADS], query[:, -_KV_HEADS:], *table

    contenders = ours_and_plain(write, arguments, stateful=True)
    return Case(f"PagedKVCache.write R={batch} T={tokens}, {dtype}", contenders, tolerance=0.01)


def _append(batch: int, tokens: int, dtype: str) -> Case:
    def append(cache: jaxops.KVCache, key: Array, value: Array) -> tuple[jaxops.KVCache]:
        return (cache.truncate(7).append(key, value),)

    def arguments() -> tuple[Any, ...]:
        cache = jaxops.KVCache.create(batch, 1024, _KV_HEADS, _DIM, dtype=dtype)
        return cache, *_inputs(batch, 1, tokens)[1:]

    contenders = ours_and_plain(append, arguments, stateful=True)
    return Case(f"KVCache.append B={batch} T={tokens}, {dtype}", contenders, tolerance=1e-3)


def cases() -> Iterator[Case]:
    for dtype in "bfloat16", "int8":
        yield _on_a_cache(1, 1, 32768, dtype)
        yield _on_a_cache(32, 1, 8192, dtype)
        yield _paged(32, 1, 8192, dtype)
    yield _on_a_cache(1, 1, 512)
    yield _on_a_cache(1, 1, 8192, "float32")
    yield _on_a_cache(1, 16, 8192)
    yield _on_a_cache(1, 512, 4096)
    yield _paged(1, 1, 8192, "float32")
    yield _paged(1, 512, 4096)
    yield _segments(8, 512)
    yield _sparse(8, 32768, 2048)
    yield _prefill(4, 4096)
    yield _append(32, 1, "int8")
    yield _append(1, 512, "float16")
    yield _write(32, 1, "int8")
    yield _write(1, 512, "float16")
