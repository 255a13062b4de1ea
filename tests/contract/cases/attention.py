import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.contract.case import BATCH, Case
from tests.ops.attention_oracle import cache_of, random_indices
from tests.support import normal

TURNS = ("linear", "linear")  # Into and out of an int8 cache.


def lengths(seed, most):
    return np.random.default_rng(seed).integers(1, most + 1, BATCH, np.int32)


def tokens(seed, count, heads=2, size=16):
    return normal(seed, BATCH, count, heads, size)


@functools.cache
def cache(seed, dtype, capacity, size=16):
    key, value = tokens(seed, 20, size=size), tokens(seed + 1, 20, size=size)
    with jaxops.options(implementation="xla"):
        filled = cache_of(key, value, dtype, lengths(seed, 20), capacity)
    return jax.device_get(filled)


def prefill(query, key, value, key_lengths, mask, query_ids, key_ids, bias, slopes, sinks, scale):
    settings = {"is_causal": True, "key_value_seq_lengths": key_lengths, "return_residual": True}
    settings |= {"segment_ids": (query_ids, key_ids), "alibi_slopes": slopes, "sinks": sinks}
    return jaxops.attention(query, key, value, bias, mask, scale=scale, **settings)


def append(dtype):
    return Case(
        "kv_cache_append",
        jaxops.KVCache.append,
        rows=lambda seed: (
            cache(seed, dtype, 96),
            tokens(seed + 2, 3),
            tokens(seed + 3, 3),
            lengths(seed, 3),
        ),
        split=(1, 2, 2, None),
        symbolic={3: "t", 96: "s"},
        variant=jnp.dtype(dtype).name,
        state=0,
        differentiable=dtype == jnp.float32,
        helpers=TURNS if dtype == jnp.int8 else (),
    )


CASES = [
    Case(
        "attention",
        prefill,
        rows=lambda seed: (
            tokens(seed, 9, heads=4),
            tokens(seed + 1, 20),
            tokens(seed + 2, 20),
            lengths(seed, 20),
            normal(seed + 3, BATCH, 4, 9, 20) > -1,
            np.int32(normal(seed + 4, BATCH, 9) > 1),
            np.int32(normal(seed + 5, BATCH, 20) > 1),
        ),
        shared=lambda seed: (
            normal(seed, 4, 1, 20),
            normal(seed + 1, 4) / 8,
            normal(seed + 2, 4),
            np.array(0.2 + seed / 8, np.float32),
        ),
        split=(2, 2, 2, None, 1, None, None, 0, 0, 0, None),
        symbolic={9: "t", 20: "s"},
        variant="prefill",
    ),
    Case(
        "attention",
        lambda query, cache: jaxops.attention(query, cache, is_causal=True),
        rows=lambda seed: (tokens(seed, 1, heads=4), cache(seed, jnp.float32, 24)),
        split=(2, 1),
        symbolic={24: "s"},
        variant="decode",
    ),
    Case(
        "attention",
        lambda query, cache, indices: jaxops.attention(query, cache, kv_indices=indices),
        rows=lambda seed: (
            # At this size no instruction set rounds to 16 bits, so float32's tolerance holds.
            tokens(seed, 2, heads=4, size=20),
            cache(seed, jnp.int8, 24, size=20),
            random_indices(seed, BATCH, 2, 20, 12),
        ),
        split=(2, 1, None),
        symbolic={24: "s"},
        variant="sparse-int8",
        helpers=TURNS,
    ),
    append(jnp.float32),
    append(jnp.int8),
]
