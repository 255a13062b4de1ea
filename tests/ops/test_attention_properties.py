"""The kernels of attention, `append` and `rope` against plain JAX, on seeded random problems."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.attention_oracle import INT8_TOLERANCE, store_int8_unturned
from tests.properties import Draws, by_plain_jax
from tests.support import FLOATS, assert_close, f64

pytestmark = pytest.mark.same_kernels_on("avx512_bf16")


def random_cache(draws, batch, capacity, kv_heads, width, value_width):
    """A cache with any lengths, and with NaN or noise stored past them."""
    lengths, dtype = draws.integers(capacity, batch), draws.pick(*FLOATS, jnp.int8, jnp.int8)
    lengths = lengths.clip(-(2**31), 2**31 - 1).astype(np.int32)
    unused = np.arange(capacity) >= lengths[:, None, None]
    shapes = [(batch, kv_heads, capacity, n) for n in (width, value_width)]
    if dtype == jnp.int8:
        tokens = [draws.rng.integers(-127, 128, shape, np.int8) for shape in shapes]
        scales = [np.abs(draws.floats(shape[:-1], np.float32)) / 64 for shape in shapes]
        scales = [np.where(unused, np.nan, x) for x in scales]
    else:
        tokens = [draws.floats(shape, dtype) for shape in shapes]
        tokens, scales = [np.where(unused[..., None], np.nan, x).astype(dtype) for x in tokens], []
    return jaxops.KVCache(*tokens, lengths, draws.rng.random(batch) < 0.3, *scales)


def per_head(draws, heads):
    slopes, sinks = (
        draws.rng.random(heads) / 16,
        draws.floats((heads,), special=[-np.inf], share=0.2),
    )
    return {"alibi_slopes": draws.maybe(slopes), "sinks": draws.maybe(sinks)}


def attention_problem(seed):
    draws = Draws(seed)
    batch, queries, keys = draws.size(4), draws.pick(1, 1, 2, 3, 7, 40, 70), draws.size(700)
    kv_heads, group = draws.pick(1, 2, 3), draws.pick(1, 2, 3, 4, 5, 9)
    width, value_width = (draws.pick(draws.size(70), 32, 64, 96) for _ in range(2))
    scores = batch, kv_heads * group, queries, keys

    def per_score():
        return tuple(draws.pick(1, size, size) for size in scores)

    arrays = {
        "query": draws.floats((batch, queries, kv_heads * group, width), special=[np.nan]),
        "bias": draws.maybe(draws.floats(per_score(), special=[-np.inf], share=0.2)),
        "mask": draws.maybe(draws.rng.random(per_score()) < 0.7),
        "query_seq_lengths": draws.maybe(draws.integers(queries, batch)),
        "kv_indices": draws.maybe(draws.integers(keys, batch, queries, draws.size(400)), 0.25),
    }
    if seed % 2:
        arrays["key"] = random_cache(draws, batch, keys, kv_heads, width, value_width)
    else:
        special = [np.nan, np.inf, -np.inf]
        arrays["key"] = draws.floats((batch, keys, kv_heads, width), special=special, share=2e-5)
        arrays["value"] = draws.floats((batch, keys, kv_heads, value_width))
        arrays["key_value_seq_lengths"] = draws.maybe(draws.integers(keys, batch))
    settings = {
        "is_causal": draws.pick(False, True),
        "scale": draws.pick(None, None, -0.2, 0.0),
        "softcap": draws.maybe(1.5),
        "local_window_size": draws.maybe((draws.size(300), draws.size(9))),
    }
    ids = tuple(
        draws.rng.integers(0, 3, (batch, n)).cumsum(-1) // draws.pick(1, 50) % 3 for n in scores[2:]
    )
    settings |= {"segment_ids": draws.maybe(ids), **per_head(draws, scores[1])}
    return functools.partial(jaxops.attention, **arrays, **settings, return_residual=True)


def paged_problem(seed):
    """A write and then attention, with any lengths and bounds, and pages outside the pool."""
    draws = Draws(seed)
    tokens, count, columns, page_size = (draws.size(most) for most in (300, 5, 20, 40))
    kv_heads, group, width = draws.pick(1, 2), draws.pick(1, 3, 9), draws.pick(draws.size(70), 32)
    pages, dtype = max(count * columns - 2, 1), draws.pick(*FLOATS, jnp.int8)
    pool = jaxops.PagedKVCache.create(pages, page_size + 1, kv_heads, width, dtype=dtype)
    query, key, value = (draws.floats((tokens, kv_heads * n, width)) for n in (group, 1, 1))
    table = draws.rng.permutation(count * columns).reshape(count, columns) - 1
    bounds = draws.pick(np.sort, np.sort, np.array)(draws.integers(tokens, count + 1))
    layout = table, draws.integers(columns * (page_size + 1), count), bounds
    settings = {
        "local_window_size": draws.maybe(draws.size(300)),
        **per_head(draws, kv_heads * group),
    }

    def run():
        written = pool.write(key, value, *layout)
        return jaxops.paged_attention(query, written, *layout, **settings, return_residual=True)

    return jax.jit(run)


def traced_attention(seed):
    """Outside `jit`, a cache that has overflowed raises."""
    return jax.jit(attention_problem(seed))


def append_problem(seed):
    draws = Draws(seed)
    batch, tokens, kv_heads, *widths = (draws.size(most) for most in (4, 40, 4, 70, 70))
    cache = random_cache(draws, batch, draws.size(60), kv_heads, *widths)
    special = [np.nan, np.inf, -np.inf, -0.0, 7e4, 1e-6]
    key, value = (draws.floats((batch, tokens, kv_heads, n), special=special) for n in widths)
    return functools.partial(cache.append, key, value, draws.maybe(draws.integers(tokens, batch)))


def rope_problem(seed):
    draws = Draws(seed)
    rows, pairs = (draws.size(3), draws.size(20)), draws.size(40)
    shape = *rows, draws.size(5), 2 * pairs + draws.pick(0, 0, 1, 17)
    x = draws.floats(shape, special=[np.nan, -0.0])
    positions = draws.integers(100_000, *rows[draws.pick(0, 1) :])
    frequencies = draws.rng.random(pairs).astype(draws.pick(*FLOATS))
    return functools.partial(jaxops.rope, x, positions, frequencies, interleaved=bool(seed % 2))


@pytest.mark.parametrize("seed", range(16))
def test_attention(kernel, seed):
    rounds = getattr(attention_problem(seed).keywords["key"], "dtype", None) == jnp.int8
    results = traced_attention(seed)(), by_plain_jax(traced_attention, seed)
    for actual, expected in zip(*results, strict=True):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, INT8_TOLERANCE if rounds else 1e-5)


@pytest.mark.parametrize("seed", range(2))
def test_paged(kernel, seed, monkeypatch):
    store_int8_unturned(monkeypatch)
    results = paged_problem(seed)(), by_plain_jax(paged_problem, seed)
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, INT8_TOLERANCE)


@pytest.mark.parametrize("seed", range(5))
def test_append(kernel, seed, monkeypatch):
    store_int8_unturned(monkeypatch)
    leaves = map(jax.tree.leaves, (append_problem(seed)(), by_plain_jax(append_problem, seed)))
    for actual, expected in zip(*leaves, strict=True):
        assert actual.dtype == expected.dtype
        np.testing.assert_array_equal(f64(actual), f64(expected))


@pytest.mark.parametrize("seed", range(5))
def test_rope(kernel, seed):
    assert_close(rope_problem(seed)(), by_plain_jax(rope_problem, seed), 1e-6)
