"""Attention: a causal prompt and its gradients, one query on a long cache, and a decoding step."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

import jaxops
from bench import gradients
from bench.attention_cases import (
    TOLERANCES,
    Shape,
    cached_run,
    replicas,
    rotating_jax_run,
    rotating_peer_run,
)
from bench.attention_peers import Attend, batched, ncnn_sdpa, onnxruntime_gqa, torch_sdpa
from bench.case import OURS, Case, Run, import_torch, jax_run


def _ncnn_causal(query: np.ndarray, key: np.ndarray, value: np.ndarray) -> Attend:
    queries, keys = query.shape[1], key.shape[1]
    bias = np.where(np.tri(queries, keys, keys - queries), 0, -np.inf) if queries > 1 else None
    return ncnn_sdpa(query, key, value, bias)


def _contenders(shape: Shape, dtype: DTypeLike, rotate: bool) -> dict[str, Callable[[], Run]]:
    def copies(dtype: DTypeLike) -> int:
        return shape.copies(dtype) if rotate else 1

    def ours(implementation: str) -> Run:
        return cached_run(shape, dtype, copies(dtype), implementation)

    def jax_nn() -> Run:
        tokens = tuple(map(batched, shape.keys_and_values("f")))
        attention = partial(jax.nn.dot_product_attention, is_causal=shape.queries > 1)
        layers = replicas(tokens, copies("f"))
        return rotating_jax_run(lambda query, kv: attention(query, *kv), shape.query(), layers)

    def peer(function: Callable[..., Attend], dtype: DTypeLike) -> Callable[[], Run]:
        return lambda: rotating_peer_run(function, shape, dtype, copies(dtype))

    contenders: dict[str, Callable[[], Run]] = {
        OURS: partial(ours, "native"),
        "ONNX Runtime f32": peer(onnxruntime_gqa, "f"),
        "ncnn f32": peer(_ncnn_causal, "f"),
        "plain JAX": partial(ours, "xla"),
    }
    if dtype == jnp.float32:
        return contenders | {"torch f32": peer(torch_sdpa, "f"), "jax.nn f32": jax_nn}
    return contenders | {"torch f16": peer(torch_sdpa, np.float16)}


def _prompt(shape: Shape, dtype: DTypeLike) -> Case:
    name = np.dtype(dtype).name
    return Case(
        f"attention causal T=S={shape.keys} {shape} {name}",
        _contenders(shape, dtype, rotate=False),
        flops=2 * shape.heads * shape.width * shape.keys * (shape.keys + 1),
        tolerance=TOLERANCES[name],
    )


def _with_gradients(shape: Shape) -> Case:
    query, (key, value) = shape.query(), shape.keys_and_values("f")
    heads_first = {"query": query[None], "key": key[None], "value": value[None]}
    inputs = {name: np.ascontiguousarray(x.swapaxes(1, 2)) for name, x in heads_first.items()}
    weights = np.random.default_rng(2).standard_normal(inputs["query"].shape, "f")

    def with_jax(op: Callable[..., Any], implementation: str) -> Run:
        return gradients.with_jax(partial(op, is_causal=True), inputs, weights, implementation)

    def with_torch() -> Run:
        attend = import_torch().nn.functional.scaled_dot_product_attention
        op = partial(attend, is_causal=True, enable_gqa=True)
        run = gradients.with_torch(op, heads_first, np.ascontiguousarray(weights.swapaxes(1, 2)))
        return dataclasses.replace(run, answer=lambda xs: run.answer(x.transpose(1, 2) for x in xs))

    contenders = {
        OURS: lambda: with_jax(jaxops.attention, "native"),
        "plain JAX": lambda: with_jax(jaxops.attention, "xla"),
        "torch f32": with_torch,
    }
    # Two products forwards and five backwards.
    flops = 7 * shape.heads * shape.width * shape.keys * (shape.keys + 1)
    return Case(
        f"attention with gradients, causal T=S={shape.keys} {shape}", contenders, flops=flops
    )


def _one_query(shape: Shape, dtype: DTypeLike) -> Case:
    name = np.dtype(dtype).name
    return Case(
        f"attention T=1 S={shape.keys} {shape} {name}",
        _contenders(shape, dtype, rotate=True),
        bytes=shape.bytes(dtype),
        tolerance=TOLERANCES[name],
    )


def _layer_step(shape: Shape, capacity: int) -> Case:
    """`rope` twice, `append` and `attention`, for which the cost of a call counts most."""
    steps = 200

    def run(cache: Any, query: Any, key: Any, frequencies: Any) -> Any:
        def step(_: Any, carry: Any) -> Any:
            cache = carry[0].truncate(shape.keys - 1)
            turn = partial(jaxops.rope, positions=cache.lengths[:, None], frequencies=frequencies)
            cache = cache.append(turn(key), key)
            return cache, jaxops.attention(turn(query + 0 * carry[1]), cache, is_causal=True)

        return lax.fori_loop(0, steps, step, (cache, query))[1]

    def prepare(implementation: str) -> Run:
        key, value = map(batched, shape.keys_and_values("f"))
        cache = jaxops.KVCache.create(1, capacity, shape.kv_heads, shape.width).append(key, value)
        frequencies = np.geomspace(1, 1e-5, shape.width // 2, dtype="f")
        arguments = cache, batched(shape.query()), key[:, :1], frequencies
        return jax_run(run, *arguments, implementation=implementation, repeats=steps)

    return Case(
        f"rope, append and attention S={shape.keys} of {capacity} {shape} float16",
        {OURS: partial(prepare, "native"), "plain JAX": partial(prepare, "xla")},
    )


def cases() -> Iterator[Case]:
    yield _prompt(Shape(2048, 2048), jnp.float32)
    yield _prompt(Shape(512, 512, 15, 5, 64), jnp.float16)
    yield _with_gradients(Shape(2048, 2048))
    yield _with_gradients(Shape(2048, 2048, 15, 5, 64))
    for dtype in jnp.float32, jnp.float16, jnp.int8:
        yield _one_query(Shape(1, 8192), dtype)
    for keys, capacity in (16, 1024), (1000, 1024), (1000, 10240):
        yield _layer_step(Shape(1, keys, 9, 3, 64), capacity)
