"""Paged attention and packed segments, against `attention` on the same work."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import jaxops
from bench.attention_cases import Shape, replicas, rotating_jax_run
from bench.attention_peers import batched
from bench.case import OURS, Case, Run

_PAGE_SIZE = 16
_causal = partial(jaxops.attention, is_causal=True)

# Sequences of one shape, and how many of them there are.
Batch = tuple[Shape, int]


def _tokens(shape: Shape) -> tuple[np.ndarray, ...]:
    """Keys and values [1, S, K, D]."""
    return tuple(map(batched, shape.keys_and_values(jnp.float16)))


def _cache(shape: Shape, count: int, dtype: DTypeLike) -> jaxops.KVCache:
    empty = jaxops.KVCache.create(count, shape.keys, shape.kv_heads, shape.width, dtype=dtype)
    key, value = (x.repeat(count, axis=0) for x in _tokens(shape))
    return empty.append(key, value)


def _pool(batches: list[Batch], dtype: DTypeLike) -> tuple[Any, ...]:
    """The arguments of `paged_attention` after the query, with the pages shuffled."""
    shapes = [shape for shape, count in batches for _ in range(count)]
    lengths = np.array([shape.keys for shape in shapes], np.int32)
    used = np.arange(0, lengths.max(), _PAGE_SIZE) < lengths[:, None]
    table = np.full(used.shape, -1, np.int32)
    table[used] = np.random.default_rng(0).permutation(used.sum())
    sizes = int(used.sum()), _PAGE_SIZE, shapes[0].kv_heads, shapes[0].width
    key, value = (np.concatenate(x, axis=1)[0] for x in zip(*map(_tokens, shapes), strict=True))
    pool = jaxops.PagedKVCache.create(*sizes, dtype=dtype)
    pool = pool.write(key, value, table, lengths, np.cumsum([0, *lengths]))
    return pool, table, lengths, np.cumsum([0, *(shape.queries for shape in shapes)], dtype="i4")


def _paged(name: str, batches: list[Batch], dtype: DTypeLike) -> Case:
    queries = [shape.queries * count for shape, count in batches]
    query = dataclasses.replace(batches[0][0], queries=sum(queries)).query()
    size = sum(shape.bytes(dtype) * count for shape, count in batches)
    decodes = batches[0][0].queries == 1
    first, count = batches[0]
    copies = -(-first.copies(dtype) // count) if decodes else 1

    def paged() -> Run:
        def attend(query: Array, pool: jaxops.PagedKVCache, *layout: Array) -> Array:
            return jaxops.paged_attention(query[0], pool, *layout)[None]

        pool, *layout = _pool(batches, dtype)
        return rotating_jax_run(attend, query, replicas(pool, copies), "native", layout)

    def contiguous() -> Run:
        def attend(query: Array, caches: Any) -> Array:
            parts = jnp.split(query, np.cumsum(queries[:-1]), axis=1)
            outs = (
                _causal(part.reshape(len(cache.lengths), -1, *part.shape[2:]), cache)
                for part, cache in zip(parts, caches, strict=True)
            )
            return jnp.concatenate([out.reshape(1, -1, *out.shape[2:]) for out in outs], axis=1)

        caches = [_cache(*batch, dtype) for batch in batches]
        return rotating_jax_run(attend, query, replicas(caches, copies), "native")

    return Case(
        f"paged {name} {first} {np.dtype(dtype).name}",
        {OURS: paged, "attention": contiguous},
        bytes=size if decodes else 0,
    )


def _segments(shape: Shape, lengths: list[int]) -> Case:
    ids = np.random.default_rng(0).permutation(len(lengths)).repeat(lengths).astype(np.int32)
    cuts = np.cumsum(lengths[:-1])

    def packed() -> Run:
        def attend(query: Array, layer: Any) -> Array:
            return _causal(query, layer[0], layer[1], segment_ids=layer[2])

        layers = replicas((*_tokens(shape), ids), 1)
        return rotating_jax_run(attend, shape.query(), layers, "native")

    def apart() -> Run:
        arrays = batched(shape.query()), *_tokens(shape)
        parts = jax.device_put(list(zip(*(np.split(x, cuts, 1) for x in arrays), strict=True)))
        attend = jax.jit(partial(_causal, implementation="native"))
        return Run(
            lambda: jax.block_until_ready([attend(*part) for part in parts]),
            lambda outs: np.concatenate(outs, axis=1)[0].swapaxes(0, 1),
        )

    return Case(
        f"{len(lengths)} causal segments T={shape.keys} {shape} float16",
        {OURS: packed, f"{len(lengths)} calls": apart},
    )


def cases() -> Iterator[Case]:
    small = partial(Shape, heads=15, kv_heads=5, width=64)
    for dtype in jnp.float32, jnp.bfloat16, jnp.float16, jnp.int8:
        yield _paged("T=1 S=8192", [(Shape(1, 8192), 1)], dtype)
        yield _paged("16 × T=1 S=1000", [(small(1, 1000), 16)], dtype)
        yield _paged("T=S=512", [(small(512, 512), 1)], dtype)
    yield _paged(
        "T=S=512 and 15 × T=S=16", [(small(512, 512), 1), (small(16, 16), 15)], jnp.float16
    )
    yield _segments(Shape(2048, 2048), [301, 97, 512, 188, 260, 45, 403, 242])
    yield _segments(small(2048, 2048), [256] * 8)
