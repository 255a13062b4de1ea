"""What the attention suites share: data, and runs that rotate through more of it than L3 holds."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jaxops
from bench.attention_peers import Attend, batched, unbatched
from bench.case import Run
from bench.limits import beyond_cache_bytes

# Several layers run in one program, as in a model, so that dispatch is not what is timed.
# Plain JAX needs fewer for that, and takes longer to compile.
_KERNEL_LAYERS, _LAYERS = 32, 4
_DISTINCT_TOKENS = 4099

TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "int8": 2e-2}


@dataclasses.dataclass(frozen=True)
class Shape:
    queries: int
    keys: int
    heads: int = 32
    kv_heads: int = 8
    width: int = 128

    def __str__(self) -> str:
        return f"{self.heads}/{self.kv_heads}×{self.width}"

    def bytes(self, dtype: DTypeLike) -> int:
        scale = 4 if dtype == jnp.int8 else 0
        return 2 * self.keys * self.kv_heads * (self.width * np.dtype(dtype).itemsize + scale)

    def copies(self, dtype: DTypeLike) -> int:
        return math.ceil(beyond_cache_bytes() / self.bytes(dtype))

    def query(self) -> np.ndarray:
        """[N, T, D]."""
        return np.random.default_rng(0).standard_normal((self.heads, self.queries, self.width), "f")

    def keys_and_values(self, dtype: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
        """[K, S, D] each. Long contexts repeat themselves, which is quicker than drawing them."""
        shape = 2, self.kv_heads, min(self.keys, _DISTINCT_TOKENS), self.width
        distinct = np.random.default_rng(1).standard_normal(shape, "f").astype(dtype)
        key, value = distinct.take(np.arange(self.keys), axis=2, mode="wrap")
        return key, value

    def cache(self, dtype: DTypeLike) -> Any:
        tokens = self.keys_and_values(jnp.float16 if dtype == jnp.int8 else dtype)
        empty = jaxops.KVCache.create(1, self.keys, self.kv_heads, self.width, dtype=dtype)
        return jax.jit(jaxops.KVCache.append, donate_argnums=0)(empty, *map(batched, tokens))


def replicas(tree: Any, count: int) -> list[Any]:
    """`count` equal pytrees on the device, each in memory of its own."""
    return [jax.device_put(tree), *(jax.tree.map(jnp.array, tree) for _ in range(count - 1))]


def rotating_jax_run(
    attend: Callable[..., Any],
    query: np.ndarray,
    layers: Sequence[Any],
    implementation: str | None = None,
    shared: Sequence[Any] = (),
) -> Run:
    """Times `attend(query, layer, *shared)`, for each of `layers` in turn."""
    depth = min(len(layers), _KERNEL_LAYERS if implementation == "native" else _LAYERS)
    stacks = itertools.cycle(
        [layers[(first + i) % len(layers)] for i in range(depth)]
        for first in range(0, len(layers), depth)
    )

    def chain(stack: list[Any], query: Any, *shared: Any) -> Any:
        outs = [attend(query, stack[0], *shared)]
        for layer in stack[1:]:
            # Each waits for the one before, or XLA would run them side by side.
            outs.append(attend(query + 0 * outs[-1], layer, *shared))
        return outs

    on_device = jax.device_put((batched(query), *shared))
    with jaxops.options(implementation=implementation):
        program = jax.jit(chain).lower(list(layers[:depth]), *on_device).compile()
    return Run(
        lambda: jax.block_until_ready(program(next(stacks), *on_device)),
        lambda outs: unbatched(outs[0]),
        depth,
    )


def rotating_peer_run(
    peer: Callable[..., Attend], shape: Shape, dtype: DTypeLike, copies: int
) -> Run:
    query, (key, value) = shape.query(), shape.keys_and_values(dtype)
    calls = itertools.cycle([peer(query, key.copy(), value.copy()) for _ in range(copies)])
    return Run(lambda: next(calls)(), np.array)


def cached_run(shape: Shape, dtype: DTypeLike, copies: int, implementation: str) -> Run:
    attend = functools.partial(jaxops.attention, is_causal=True)
    caches = replicas(shape.cache(dtype), copies)
    return rotating_jax_run(attend, shape.query(), caches, implementation)
