"""Prints how much longer ten times the work takes: python -m bench.scaling."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from bench import timing
from bench.case import Run, jax_run

_ROUNDS = 5
_native = functools.partial(jax_run, implementation="native")


def _normal(*shape: int) -> np.ndarray:
    """A long array repeats itself, which is quicker than drawing it."""
    return np.resize(np.random.default_rng(0).standard_normal(1 << 22, np.float32), shape)


def _top_k(rows: int, width: int) -> Run:
    return _native(lambda x: jaxops.top_k(x, 50), _normal(rows, width))


def _top_p(vocabulary: int) -> Run:
    sample = functools.partial(jaxops.sample, top_p=0.9)
    return _native(sample, jax.random.key(0), _normal(8, vocabulary))


def _nvfp4(rows: int) -> Run:
    return _native(jaxops.quantize_nvfp4, _normal(rows, 4096).astype(jnp.bfloat16))


def _linear(tokens: int) -> Run:
    weight = jaxops.quantize(_normal(2048, 2048), "q4_0")
    return _native(jaxops.linear, _normal(tokens, 2048), weight)


def _attention(queries: int, keys: int) -> Run:
    attend = functools.partial(jaxops.attention, is_causal=queries > 1)
    key = _normal(1, keys, 8, 128)
    return _native(attend, _normal(1, queries, 32, 128), key, -key)


def _scan(tokens: int) -> Run:
    x, dt, B = _normal(1, tokens, 48, 64), _normal(1, tokens, 48), _normal(1, tokens, 1, 128)
    return _native(jaxops.mamba_chunk_scan, x, np.exp(dt - 3), -np.exp(_normal(48)), B, -B)


def _decode_step(capacity: int) -> Run:
    model = jaxops.load("HuggingFaceTB/SmolLM2-135M-Instruct", quantize="q8_0")
    step = jax.jit(lambda model, *inputs: model(*inputs, last_only=True), donate_argnums=2)
    tokens = np.arange(257, dtype=np.int32)[None]
    _, filled = step(model, tokens[:, :-1], model.init_cache(1, capacity))
    cache: Any = None

    def reset() -> None:
        nonlocal cache
        cache = jax.block_until_ready(jax.tree.map(jnp.copy, filled))

    def call() -> None:
        nonlocal cache  # It is kept, since giving its memory back is no part of a step.
        _, cache = jax.block_until_ready(step(model, tokens[:, -1:], cache))

    return Run(call, reset=reset)


# What grows, from which size, and the work at a size. Where memory is the limit, no size fits in a
# cache of 32 MB.
_WORK: list[tuple[str, int, Callable[[int], Run]]] = [
    ("top-k, 64 rows: their length", 262144, functools.partial(_top_k, 64)),
    ("top-k, rows of 32768: their number", 512, lambda rows: _top_k(rows, 32768)),
    ("top-p, 8 rows: the vocabulary", 25000, _top_p),
    ("NVFP4 quantise: rows of 4096", 8192, _nvfp4),
    ("linear, q4_0: tokens", 256, _linear),
    ("attention, one query: keys", 8192, functools.partial(_attention, 1)),
    ("attention, causal: tokens", 400, lambda tokens: _attention(tokens, tokens)),
    ("chunk scan: tokens", 2048, _scan),
    ("SmolLM2-135M's step after 256 tokens: the cache's capacity", 512, _decode_step),
]


def main() -> None:
    print("| What grows | From | To | Time |\n|---|--:|--:|--:|")
    for name, size, prepare in _WORK:
        seconds = timing.in_turns({"small": prepare(size), "large": prepare(10 * size)}, _ROUNDS)
        growth = seconds["large"] / seconds["small"]
        print(f"| {name} | {size} | {10 * size} | {growth:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
