import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import KVCache
from jaxops._ops import kv_int8
from tests.ops.attention_oracle import attend_between_appends, cache_of, inputs
from tests.support import FLOATS, assert_close, assert_same_bits, compiled, f64, normal

pytestmark = pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16")


@pytest.mark.parametrize("dtype", FLOATS)
def test_appends_follow_each_rows_own_tokens(implementation, dtype):
    cache = KVCache.create(3, 9, 2, 19, value_dim=32, dtype=dtype)
    expected = [np.zeros((3, 9, 2, width), dtype) for width in (19, 32)]
    filled = np.zeros(3, int)
    for seed, lengths in enumerate([[4, 0, 1], [2, 3, 4], [3, 1, 0]]):
        tokens = normal(seed, 3, 4, 2, 19), normal(seed + 9, 3, 4, 2, 32, dtype=jnp.bfloat16)
        cache = cache.append(*tokens, lengths)
        for stored, new in zip(expected, tokens, strict=True):
            for row, count in enumerate(lengths):
                stored[row, filled[row] : filled[row] + count] = np.float32(new[row, :count])
        filled += lengths
    np.testing.assert_array_equal(cache.lengths, filled)
    np.testing.assert_array_equal(cache.overflowed, False)
    jax.tree.map(assert_same_bits, list(cache.read()), expected)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.int8])
def test_tokens_that_do_not_fit_overwrite_nothing(implementation, dtype):
    _, key, value = inputs(2, 1, 4)
    first = cache_of(key, value, dtype, [4, 1], capacity=5)
    cache = first.append(-key, -value, [4, 4])
    np.testing.assert_array_equal(cache.lengths, [5, 5])
    np.testing.assert_array_equal(cache.overflowed, [True, False])
    for now, before in zip(map(f64, cache.read()), map(f64, first.read()), strict=True):
        np.testing.assert_array_equal(now[0], [*before[0, :4], -before[0, 0]])
        np.testing.assert_array_equal(now[1, :2], [before[1, 0], -before[1, 0]])

    np.testing.assert_array_equal(cache.append(key, value, [0, 0]).overflowed, [True, False])
    np.testing.assert_array_equal(cache.truncate([5, 5]).overflowed, False)


def test_truncate_never_lengthens_and_later_tokens_replace_the_rest(implementation):
    _, key, value = inputs(3, 1, 4)
    cache = cache_of(key, value, jnp.float32, capacity=8).truncate([2, 2**40, -7])
    np.testing.assert_array_equal(cache.lengths, [2, 4, 0])
    stored, _ = cache.append(-key, -value).read()
    np.testing.assert_array_equal(stored[0, :6], [*key[0, :2], *-key[0]])


def test_wild_lengths_are_clamped(implementation):
    _, key, value = inputs(3, 1, 4)
    cache = cache_of(key, value, jnp.float32, [-5, 2**32 + 1, 2**31 - 1], capacity=8)
    np.testing.assert_array_equal(cache.lengths, [0, 4, 4])
    np.testing.assert_array_equal(cache.overflowed, False)

    wild = np.int32([-(2**31), 2**31 - 1, 7])
    cache = jax.tree.map(lambda x: wild if x.dtype == jnp.int32 else x, cache).append(key, value)
    np.testing.assert_array_equal(cache.lengths, [4, 8, 8])


@pytest.mark.parametrize(("capacity", "tokens"), [(0, 2), (3, 0)])
def test_no_room_or_no_tokens(implementation, capacity, tokens):
    _, key, value = inputs(2, 1, tokens)
    cache = KVCache.create(2, capacity, 2, 16, dtype=jnp.int8).append(key, value)
    np.testing.assert_array_equal(cache.lengths, 0)
    np.testing.assert_array_equal(cache.overflowed, tokens > 0)


def test_int8_rounds_each_token_and_head_on_its_own_scale(implementation):
    _, key, value = inputs(2, 1, 9, width=37, value_width=64)
    key *= np.float32(10.0 ** np.arange(-18, 18)).reshape(2, 9, 2, 1)
    for stored, exact in zip(cache_of(key, value, jnp.int8).read(), (key, value), strict=True):
        basis = f64(kv_int8.turned(np.eye(exact.shape[-1], dtype=np.float32)))
        np.testing.assert_allclose(basis @ basis.T, np.eye(len(basis)), atol=1e-6)
        step = np.abs(exact @ basis).max(-1, keepdims=True) / 127
        assert (np.abs((f64(stored) - exact) @ basis) <= 0.5001 * step).all()


@pytest.mark.parametrize("width", [64, 96, 128])
def test_int8_spreads_an_outlier_or_an_offset_over_all_channels(width):
    key = normal(0, 1, width + 1, 1, width)
    key[0, :, 0] += np.concatenate([300 * np.eye(width), np.full((1, width), 30)])
    error = cache_of(key, key, jnp.int8).read()[0] - key
    assert (np.linalg.norm(error, axis=-1) < 0.008 * np.linalg.norm(key, axis=-1)).all()


@pytest.mark.parametrize(
    ("dtype", "fits", "too_large"), [(jnp.float16, 65519, 65520), (jnp.bfloat16, 3.39e38, 3.4e38)]
)
def test_a_number_beyond_the_dtype_becomes_nan(implementation, dtype, fits, too_large):
    x = np.float32([fits, too_large, -too_large, np.inf]).reshape(1, 4, 1, 1)
    cache = cache_of(x, x, dtype)
    for stored in cache.read():
        np.testing.assert_array_equal(
            f64(stored).ravel(), [jnp.finfo(dtype).max, *[np.nan] * 2, np.inf]
        )
    assert np.isnan(jaxops.attention(-np.ones((1, 1, 1, 1), "f"), cache.truncate(2))).all()


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.int8])
def test_only_float32_takes_the_derivatives_of_keys_and_values(dtype):
    def loss(query, key, value, dtype):
        return jaxops.attention(query, cache_of(key, value, dtype)).sum()

    arrays = inputs(1, 2, 5)
    for argument in 1, 2:
        with pytest.raises(ValueError, match=f"{jnp.dtype(dtype)} would lose the derivatives"):
            jax.eval_shape(
                jax.grad(jax.jit(functools.partial(loss, dtype=dtype)), argument), *arrays
            )
    of_query = jax.jit(jax.grad(loss), static_argnums=3)
    assert_close(of_query(*arrays, dtype), of_query(*arrays, jnp.float32), 3e-2)


def test_int8_keeps_zeros_and_does_not_hide_nan_or_infinity(implementation):
    key = np.ones((1, 4, 1, 20), np.float32)
    key[0, 0], key[0, 1], key[0, 2, 0, 3], key[0, 3, 0, 19] = 0, 1e-37, np.nan, -np.inf
    stored, _ = cache_of(key, key, jnp.int8).read()
    np.testing.assert_array_equal(stored[0, :2], 0)
    np.testing.assert_array_equal(stored[0, 2:], np.nan)


@pytest.mark.parametrize("dtype", [*FLOATS, jnp.int8])
def test_a_donated_cache_is_not_copied_when_a_loop_reads_it_between_appends(implementation, dtype):
    cache = jax.eval_shape(lambda: KVCache.create(1, 2**15, 2, 64, dtype=dtype))
    query, key, _ = inputs(1, 1, 1, width=64)
    program = compiled(attend_between_appends, cache, query, key, donate_argnums=0)
    assert not re.search(r"32768(,64)?\]\S* copy\(", program.as_text())
    tile = 2**20 if jax.default_backend() == "cpu" else cache._value.size * 5  # There, all values.
    assert program.memory_analysis().temp_size_in_bytes < 2**20 + tile * (implementation == "xla")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: KVCache.create(1, -1, 2, 8), ValueError, "create: capacity must be from 0"),
        (lambda: KVCache.create(1, 4.0, 2, 8), TypeError, "create: capacity must be a Python int"),
        (lambda: KVCache.create(1, 4, 2, 8, dtype=jnp.uint8), TypeError, "create: dtype .* uint8"),
        (
            lambda: KVCache.create(1, 4, 2, 8).append(normal(0, 1, 3, 2, 9), normal(0, 1, 3, 2, 8)),
            ValueError,
            r"append: key must have shape \[1, t, k=2, d=8\], got \[1, 3, 2, 9\]",
        ),
        (
            lambda: KVCache.create(1, 4, 2, 8).truncate([1, 2]),
            ValueError,
            r"truncate: lengths must have shape \[1\], got \[2\]",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=f"KVCache.{message}"):
        call()
