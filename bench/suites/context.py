"""One layer's time per token against the context: dense, on an int8 cache, and sparse."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import jaxops
from bench.attention_cases import (
    TOLERANCES,
    Shape,
    cached_run,
    replicas,
    rotating_jax_run,
    rotating_peer_run,
)
from bench.attention_peers import torch_sdpa
from bench.case import OURS, Case, Run, import_torch, to_torch
from bench.limits import beyond_cache_bytes

_CONTEXTS = 640, 2176, 8320, 32768, 131072
_KEPT = 2048


def _dense(shape: Shape, dtype: DTypeLike) -> Case:
    name, copies = np.dtype(dtype).name, shape.copies(dtype)
    contenders = {
        OURS: partial(cached_run, shape, dtype, copies, "native"),
        "plain JAX": partial(cached_run, shape, dtype, copies, "xla"),
    }
    if dtype == jnp.float16:
        contenders["torch"] = partial(rotating_peer_run, torch_sdpa, shape, dtype, copies)
    return Case(
        f"context S={shape.keys} {shape} dense {name}",
        contenders,
        bytes=shape.bytes(dtype),
        tolerance=TOLERANCES[name],
        curve=(f"dense {name}", shape.keys),
    )


def _kept(shape: Shape) -> Shape:
    return Shape(1, min(_KEPT, shape.keys))


def _scores(shape: Shape) -> np.ndarray:
    """An indexer's, for so many steps that the chosen keys never stay in the CPU's caches."""
    steps = math.ceil(beyond_cache_bytes() / _kept(shape).bytes(jnp.float16))
    return np.random.default_rng(2).standard_normal((steps, 1, 1, shape.keys), "f")


def _select_and_attend(query: Array, layer: tuple[Any, Array]) -> Array:
    cache, scores = layer
    # As in a model, the selection must wait for the layer before.
    lengths = cache.lengths - jnp.isnan(query[:, 0, 0, 0])
    k = min(_KEPT, cache.capacity)
    _, chosen = jaxops.top_k(scores, k, lengths=lengths[:, None], sorted=False)
    return _attend(query, (cache, chosen))


def _attend(query: Array, layer: tuple[Any, Array]) -> Array:
    return jaxops.attention(query, layer[0], kv_indices=layer[1])


def _sparse_jax(shape: Shape, selects: bool, implementation: str) -> Run:
    caches = replicas(shape.cache(jnp.float16), shape.copies(jnp.float16))
    choices = _scores(shape)
    if not selects:
        choices = np.sort(np.argpartition(choices, -_KEPT)[..., -_KEPT:]).astype(np.int32)
    layers = list(zip(itertools.cycle(caches), jax.device_put(list(choices))))
    attend = _select_and_attend if selects else _attend
    return rotating_jax_run(attend, shape.query(), layers, implementation)


def _sparse_torch(shape: Shape) -> Run:
    torch, tokens = import_torch(), shape.keys_and_values(np.float16)
    query = to_torch(shape.query().astype(np.float16)).reshape(1, shape.kv_heads, -1, shape.width)
    caches = [[to_torch(x.copy()) for x in tokens] for _ in range(shape.copies(np.float16))]
    layers = itertools.cycle(zip(itertools.cycle(caches), to_torch(_scores(shape))))

    def call() -> Any:
        cache, scores = next(layers)
        chosen = torch.topk(scores.ravel(), _kept(shape).keys, sorted=False).indices
        key, value = (x.index_select(1, chosen)[None] for x in cache)
        return torch.nn.functional.scaled_dot_product_attention(query, key, value)

    return Run(call)


def _sparse(shape: Shape, selects: bool) -> Case:
    contenders = {OURS: partial(_sparse_jax, shape, selects, "native")}
    if selects:
        contenders["plain JAX"] = partial(_sparse_jax, shape, selects, "xla")
        contenders["torch"] = partial(_sparse_torch, shape)
    return Case(
        f"context S={shape.keys} {shape} sparse float16 {'with' if selects else 'without'} top_k",
        contenders,
        bytes=_kept(shape).bytes(jnp.float16),
        tolerance=TOLERANCES["float16"],
        curve=(f"top_k and sparse float16, k={_KEPT}", shape.keys) if selects else None,
    )


def cases() -> Iterator[Case]:
    for shape in (Shape(1, keys) for keys in _CONTEXTS):
        yield _dense(shape, jnp.float16)
        yield _dense(shape, jnp.int8)
        yield _sparse(shape, selects=True)
    for keys in 4096, 131072:
        yield _sparse(Shape(1, keys), selects=False)
