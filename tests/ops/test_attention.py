import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.attention_oracle import INT8_TOLERANCE, cache_of, inputs, oracle, random_indices
from tests.support import FLOATS, assert_close, assert_same_bits, compiled, f64, normal

pytestmark = pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16")

MANY = 67  # Up to 64 queries take the decoding kernel, and more take the other.
EITHER_KERNEL = pytest.mark.parametrize("queries", [1, MANY])
ALSO_WITH_VNNI = pytest.mark.same_kernels_on("avx512_bf16")


def assert_matches_oracle(query, key, value, **settings):
    out, residual = jaxops.attention(query, key, value, **settings, return_residual=True)
    expected, expected_residual = oracle(query, key, value, **settings)
    assert (out.dtype, residual.dtype) == (query.dtype, jnp.float32)
    assert_close(out, expected)
    assert_close(residual, expected_residual)


def assert_cache_matches_oracle(query, cache, **settings):
    expected, _ = oracle(query, *cache.read(), key_value_seq_lengths=cache.lengths, **settings)
    tolerance = INT8_TOLERANCE if cache.dtype == jnp.int8 else 1e-5
    assert_close(jaxops.attention(query, cache, **settings), expected, tolerance)


def runs(seed, batch, tokens, longest):
    """Segment ids from 0 to 3, in runs of random lengths."""
    rng = np.random.default_rng(seed)
    ids = np.repeat(rng.integers(0, 4, batch * tokens), rng.integers(1, longest, batch * tokens))
    return ids[: batch * tokens].reshape(batch, tokens)


def mean_of(values, queries=1, heads=1, kv_heads=1, **settings):
    """With zero queries and keys, each query gives the mean of the values that it sees."""
    value = np.tile(np.float32(values)[:, None, None], (1, kv_heads, 1))
    query = np.zeros((queries, heads, 1), np.float32)
    return np.asarray(jaxops.attention(query, np.zeros_like(value), value, **settings))[..., 0]


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "kv_heads", "width", "value_width"),
    [
        (1, 1, 1, 1, 1, 1),
        (1, 1000, 9, 3, 64, 64),
        (1, 9001, 7, 1, 80, 96),
        (2, 300, 2, 2, 19, 35),
        (7, 700, 6, 2, 64, 48),
        (33, 17, 6, 1, 12, 11),
        (270, 530, 2, 1, 64, 40),
    ],
)
def test_causal_matches_float64(implementation, queries, keys, heads, kv_heads, width, value_width):
    arrays = inputs(2, queries, keys, heads, kv_heads, width, value_width)
    assert_matches_oracle(*arrays, is_causal=True)


@EITHER_KERNEL
@pytest.mark.parametrize("dtypes", [FLOATS, FLOATS[1:] + FLOATS[:1]], ids=["f32", "bf16"])
def test_each_operand_has_its_own_dtype(implementation, queries, dtypes):
    arrays = [x.astype(dtype) for x, dtype in zip(inputs(1, queries, 70), dtypes, strict=True)]
    assert_matches_oracle(*arrays, bias=normal(3, 70, dtype=dtypes[1]), scale=-0.4)


@pytest.mark.parametrize(("queries", "sparse"), [(1, False), (9, False), (50, False), (11, True)])
def test_every_option_at_once(implementation, queries, sparse):
    keys = 600
    assert_matches_oracle(
        *inputs(3, queries, keys, width=32),
        bias=normal(3, 4, 1, keys),
        mask=normal(4, 3, 1, queries, keys) > -0.5,
        query_seq_lengths=[queries, queries // 2, queries],
        key_value_seq_lengths=[keys - 3, 290, queries // 2],
        local_window_size=(400, 2),
        softcap=1.5,
        kv_indices=random_indices(5, 3, queries, keys, 530) if sparse else None,
        segment_ids=(runs(6, 3, queries, 7), runs(7, 3, keys, 40)),
        alibi_slopes=np.float32([0.1, 0.02, 0, -0.01]),
        sinks=np.float32([-np.inf, 0, 3, 6]),
    )


def test_segments_in_any_order(implementation):
    """The rows have runs, ids that come back, ids at random, and ids beyond int32."""
    ids = np.uint32(
        [
            np.repeat([9, 2, 5, 0], [100, 1, 290, 209]),
            np.repeat([1, 2, 1, 3, 2], [30, 250, 50, 200, 70]),
            np.random.default_rng(0).integers(0, 50, 600),
            np.repeat([2**32 - 1, 2**31, 2**31 + 1], 200),
        ]
    )
    assert_matches_oracle(*inputs(4, 600, 600, heads=2, kv_heads=1, width=4), segment_ids=ids)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.int8])
def test_segments_slopes_and_sinks_on_a_cache(implementation, dtype, queries):
    query, key, value = inputs(2, queries, 700, width=32)
    assert_cache_matches_oracle(
        query,
        cache_of(key, value, dtype, [700, 333]),
        is_causal=True,
        segment_ids=(runs(1, 2, queries, 7), runs(2, 2, 700, 90)),
        alibi_slopes=np.float32([0.1, 0.02, 0.001, 0]),
        sinks=normal(3, 4),
    )


@pytest.mark.parametrize("queries", [1, 768])
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="about the CPU's tiles")
def test_tiles_of_other_segments_are_never_read(implementation, queries):
    """A hidden NaN value would show, since it gets a weight of zero."""
    query, key, value = inputs(1, queries, 2304, heads=1, kv_heads=1, width=4)
    ids = np.full((1, queries), 7), np.repeat([[7, 9, 7]], 768, axis=1)
    expected, _ = oracle(query, key, value, segment_ids=ids)
    value[:, 768:1536] = np.nan
    assert_close(jaxops.attention(query, key, value, segment_ids=ids), expected)


@EITHER_KERNEL
def test_a_sink_takes_weight_and_gives_no_value(implementation, queries):
    query, key, value = inputs(3, queries, 5)
    value[1] = np.nan
    lengths = {"key_value_seq_lengths": [5, 0, 5], "query_seq_lengths": [queries, queries, 0]}
    sinks = np.float32([-200, 0, 200, -np.inf])
    out, residual = jaxops.attention(
        query, key, value, sinks=sinks, **lengths, return_residual=True
    )
    assert_close(out, oracle(query, key, value, sinks=sinks, **lengths)[0])
    np.testing.assert_array_equal(residual[:2, :, 2], 200)
    np.testing.assert_array_equal(residual[1:, 0], [sinks, [-np.inf] * 4])


@EITHER_KERNEL
def test_a_traced_scale_and_window_differ_between_rows(implementation, queries):
    arrays = inputs(3, queries, 90)
    scales, windows = np.float32([0.3, -1, 0]), np.int32([[20, 0], [-1, 3], [2**31 - 1, -7]])
    attend = lambda q, k, v, s, w: jaxops.attention(q, k, v, scale=s, local_window_size=w)  # noqa: E731
    for row, out in enumerate(jax.jit(jax.vmap(attend))(*arrays, scales, windows)):
        window = np.where(windows[row] < 0, np.inf, windows[row])
        own = (x[[row]] for x in arrays)
        assert_close(out, oracle(*own, scale=scales[row], local_window_size=window)[0][0])


@pytest.mark.parametrize(("queries", "sparse"), [(2, False), (2, True), (MANY, False)])
@pytest.mark.parametrize("shapes", [((), (2, 4, -1, 1)), ((2, 1, -1, 1), (4, 1, 40))], ids=str)
def test_bias_and_mask_broadcast(implementation, queries, sparse, shapes):
    bias, mask = (normal(3, *(queries if n < 0 else n for n in shape)) for shape in shapes)
    indices = random_indices(4, 2, queries, 40, 20) if sparse else None
    assert_matches_oracle(*inputs(2, queries, 40), bias=bias, mask=mask > 0, kv_indices=indices)


@pytest.mark.parametrize(("queries", "sparse"), [(1, False), (2, True), (5, False), (23, False)])
@pytest.mark.parametrize("dtype", [*FLOATS, pytest.param(jnp.int8, marks=ALSO_WITH_VNNI)])
def test_cache_stands_for_keys_values_and_lengths(implementation, dtype, queries, sparse):
    _, key, value = inputs(2, 0, 331, width=64, value_width=96)
    cache = cache_of(key, value, dtype, [331, 77], capacity=400)
    indices = random_indices(3, 2, queries, 400, 300) if sparse else None
    query = normal(0, 2, queries, 6, 64)
    assert_cache_matches_oracle(query, cache, is_causal=True, kv_indices=indices)


@ALSO_WITH_VNNI
def test_the_largest_int8_products_do_not_overflow(implementation):
    value = np.ones((1, 300, 1, 1024), np.float32)
    key = value * np.linspace(1, 1.05, 300, dtype=np.float32)[:, None, None]
    assert_cache_matches_oracle(value[:, :1], cache_of(key, value.cumsum(1), jnp.int8))


@EITHER_KERNEL
def test_int8_cache_is_close_to_float32(implementation, queries):
    query, key, value = inputs(1, queries, 128, heads=8, width=128)
    out = jaxops.attention(query, cache_of(key, value, jnp.int8), is_causal=True)
    assert np.abs(f64(out) - oracle(query, key, value, is_causal=True)[0]).max() < 2e-2


@EITHER_KERNEL
@pytest.mark.parametrize("width", [128, 80])
def test_an_outlier_does_not_swamp_an_int8_cache(implementation, queries, width):
    """Blocks of 32 with a scale each would be off by 0.3."""
    query, key, value = inputs(1, queries, 128, width=width)
    key[..., 3] += 300
    value[..., 7] += 300
    out = f64(jaxops.attention(query, cache_of(key, value, jnp.int8)))
    expected = oracle(query, key, value)[0]
    assert np.linalg.norm(out - expected) < 0.15 * np.linalg.norm(np.delete(expected, 7, axis=-1))


@ALSO_WITH_VNNI
def test_an_outlier_of_the_query_costs_the_kernel_no_precision(implementation):
    query, key, value = inputs(1, 1, 128, width=128)
    query[..., 3] = 1e4
    key[..., 3] *= 1e-4
    assert_cache_matches_oracle(query, cache_of(key, value, jnp.int8))


@EITHER_KERNEL
def test_a_huge_query_finds_no_noise_in_a_channel_that_keys_leave_empty(implementation, queries):
    query, key, value = inputs(1, queries, 128, width=128)
    query[:, :, :2, 3], key[:, :100, 0, 3] = 1e4, 0  # The other head, and padding, do use it.
    cache = cache_of(key, value, jnp.int8, [100])
    expected, _ = oracle(query, key, value, key_value_seq_lengths=[100])
    assert np.abs(f64(jaxops.attention(query, cache)) - expected).max() < 2e-2
    assert_cache_matches_oracle(query, cache)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a promise of the CPU's kernels")
@pytest.mark.parametrize(
    ("dtype", "heads", "window"), [(jnp.float16, 6, None), (jnp.int8, 16, 300), (jnp.int8, 2, None)]
)
def test_sixteen_queries_have_the_bits_of_sixteen_steps(kernel, dtype, heads, window):
    query, key, value = inputs(1, 16, 520, heads=heads, width=64)
    cache = cache_of(key, value, dtype)
    attend = jax.jit(lambda *x: jaxops.attention(*x, is_causal=True, local_window_size=window))
    steps = [attend(query[:, [i]], cache.truncate(505 + i)) for i in range(16)]
    assert_same_bits(attend(query, cache), np.concatenate(steps, axis=1))


@EITHER_KERNEL
def test_a_cache_that_overflowed_gives_nan_until_it_is_truncated(implementation, queries):
    query, key, value = inputs(2, queries, 6)
    cache = cache_of(key, value, jnp.float32, [6, 5], capacity=5)
    attend = jax.jit(lambda cache: jaxops.attention(query, cache, return_residual=True))
    expected = oracle(query, key[:, :5], value[:, :5])
    for flagged, cleared, right in zip(
        attend(cache), attend(cache.truncate(5)), expected, strict=True
    ):
        assert np.isnan(flagged[0]).all()
        assert_close(flagged[1], right[1])
        assert_close(cleared, right)
    with pytest.raises(ValueError, match="overflowed its capacity of 5 tokens"):
        jaxops.attention(query, cache)


def test_a_prompt_in_ragged_chunks_equals_one_pass(implementation):
    query, key, value = inputs(2, 16, 16)
    expected, _ = oracle(query, key, value, is_causal=True)
    cache = jaxops.KVCache.create(2, 20, 2, 16, dtype=jnp.float32)
    for lengths in [8, 3], [0, 8], [8, 5]:
        steps = np.minimum(np.asarray(cache.lengths)[:, None] + np.arange(8), 15)
        chunk = np.arange(2)[:, None], steps
        cache = cache.append(key[chunk], value[chunk], lengths)
        out = jaxops.attention(query[chunk], cache, is_causal=True, query_seq_lengths=lengths)
        real = np.arange(8) < np.array(lengths)[:, None]
        assert_close(out, expected[chunk] * real[..., None, None])


def test_a_window_applies_without_any_other_option(implementation):
    means = mean_of([0, 1, 2, 3], queries=4, local_window_size=(1, 0))
    np.testing.assert_array_equal(means[:, 0], [0, 0.5, 1.5, 2.5])


def test_key_lengths_apply_without_query_lengths(implementation):
    np.testing.assert_array_equal(mean_of([1, 3, 100, 100], key_value_seq_lengths=[2]), [[2]])


@pytest.mark.parametrize("size", [4, MANY])
def test_padded_queries_line_up_with_as_many_keys(implementation, size):
    settings = {"queries": size, "query_seq_lengths": [2]}
    causal = mean_of(np.arange(size), is_causal=True, **settings)
    np.testing.assert_array_equal(causal[:4, 0], [0, 0.5, 0, 0])
    windowed = mean_of(np.arange(size), local_window_size=1, **settings)
    np.testing.assert_array_equal(windowed[:4, 0], [0.5, 1, 0, 0])


def test_a_mask_with_one_head_serves_all(implementation):
    means = mean_of([1, 3, 100], heads=4, kv_heads=2, mask=np.array([[[True, True, False]]]))
    np.testing.assert_array_equal(means, [[2] * 4])


@EITHER_KERNEL
@pytest.mark.parametrize("keys", [256, 2048])
def test_wholly_masked_tiles_give_no_nan(implementation, queries, keys):
    means = mean_of(np.arange(keys), queries, mask=np.arange(keys) >= keys // 2)
    np.testing.assert_array_equal(means, 0.75 * keys - 0.5)


@EITHER_KERNEL
def test_a_query_without_keys_gives_zeros(implementation, queries):
    bias = np.float32([0, -np.inf, 0, 0]).reshape(4, 1, 1, 1)
    mask = np.array([False, True, True, True]).reshape(4, 1, 1, 1)
    out, residual = jaxops.attention(
        *(x * np.nan for x in inputs(4, queries, 5)),
        bias,
        mask,
        key_value_seq_lengths=[5, 5, 0, 5],
        query_seq_lengths=[queries, queries, queries, 0],
        return_residual=True,
    )
    np.testing.assert_array_equal(out, 0)
    np.testing.assert_array_equal(residual, -np.inf)


@pytest.mark.parametrize(
    ("queries", "keys", "listed"), [(0, 5, 0), (MANY, 0, 0), (2, 0, 3), (2, 5, 0)]
)
def test_empty_axes(implementation, queries, keys, listed):
    indices = np.zeros((2, queries, listed), np.int32) if queries == 2 else None
    out = jaxops.attention(*inputs(2, queries, keys), kv_indices=indices)
    np.testing.assert_array_equal(out, np.zeros((2, queries, 4, 16), np.float32), strict=True)


@pytest.mark.parametrize(("queries", "sparse"), [(1, False), (1, True), (MANY, False)])
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.int8])
def test_nothing_past_the_length_matters(implementation, dtype, queries, sparse):
    query, key, value = inputs(2, queries, 40, width=32)
    indices = random_indices(3, 2, queries, 40, 30) if sparse else None

    def run():
        cache = cache_of(key, value, dtype).truncate([23, 23])
        return jaxops.attention(query, cache, kv_indices=indices)

    expected = run()
    key[:, 23:], value[:, 23:] = np.nan, np.inf
    assert_same_bits(run(), expected)


@EITHER_KERNEL
def test_nan_reaches_only_the_queries_that_see_it(implementation, queries):
    query, key, value = inputs(2, queries, 300)
    key[0, 299, 1, 3] = query[1, 0, 0, 0] = np.nan
    out = jaxops.attention(query, key, value, is_causal=True)
    assert np.isnan(np.asarray(out)).any(-1).sum() == 3
    assert_close(out, oracle(query, key, value, is_causal=True)[0])


@EITHER_KERNEL
def test_huge_scores_do_not_overflow(implementation, queries):
    query, key, value = inputs(2, queries, 300)
    assert_matches_oracle(np.round(query * 100), np.round(key * 100), value, is_causal=True)


def test_wild_integers_are_clamped_or_skipped(implementation):
    wild = [-(2**40), -1, 2**31 - 1, 2**32 + 1]
    indices = np.broadcast_to(np.array([*wild, 9, 8, 0]), (4, MANY, 7))
    for settings in {"kv_indices": indices}, {"local_window_size": 2**70}:
        settings |= {"query_seq_lengths": wild[1:] + wild[3:], "key_value_seq_lengths": wild}
        assert_matches_oracle(*inputs(4, MANY, 9), **settings)


def test_sparse_prefill_larger_than_one_wave(implementation):
    query, key, value = inputs(1, 300, 40, heads=4, kv_heads=4, width=4, value_width=256)
    indices = random_indices(3, 1, 300, 40, 5)
    assert_matches_oracle(query, key, value, kv_indices=indices)


@pytest.mark.parametrize(("queries", "keys"), [(1, 3000), (8, 900), (150, 400)])
def test_bits_depend_on_neither_threads_nor_capacity(queries, keys):
    query, key, value = inputs(1, queries, keys, heads=9, kv_heads=3, width=64)

    def run(threads, capacity):
        with jaxops.options(implementation="native", threads=threads):
            cache = cache_of(key, value, jnp.float16, capacity=capacity)
            return jaxops.attention(query, cache, is_causal=True)

    assert_same_bits(run(5, keys), run(1, keys))
    if jax.default_backend() == "cpu":
        assert_same_bits(run(2, 10 * keys), run(1, keys))


def test_agrees_with_jax_nn_where_both_are_defined(implementation):
    arrays = [x[0] for x in inputs(1, 20, 20)]
    settings = {"bias": normal(3, 1, 4, 20, 20), "is_causal": True, "local_window_size": 5}
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(lambda *x: jax.nn.dot_product_attention(*x, **settings))(*arrays)
    assert_close(jaxops.attention(*arrays, **settings), expected)


def test_float64_runs_in_float64():
    arrays = inputs(1, 3, 9, dtype=np.float64)
    with jax.enable_x64():
        assert_close(jaxops.attention(*arrays), oracle(*arrays)[0], 1e-14)


@pytest.mark.parametrize("sparse", [False, True])
def test_gradients_match_finite_differences_and_ignore_padding(sparse):
    queries, keys = (10 if sparse else 260), 520
    arrays = [*inputs(1, queries, keys, 2, 1, 4), normal(3, keys), np.float32(0.6)]
    arrays += [np.float32([0.01, 0.1]), np.float32([2, 4])]
    arrays[0][:, -1] = arrays[1][:, -5:] = arrays[2][:, -5:] = np.nan
    settings = {
        "is_causal": True,
        "softcap": 2.0,
        "query_seq_lengths": [queries - 1],
        "key_value_seq_lengths": [keys - 5],
        "kv_indices": random_indices(4, 1, queries, keys, 515) if sparse else None,
    }
    settings["segment_ids"] = runs(1, 1, queries, 9), runs(2, 1, keys, 50)
    weights = normal(5, 1, queries, 2, 4)

    def named(arrays):
        names = "query", "key", "value", "bias", "scale", "alibi_slopes", "sinks"
        return dict(zip(names, arrays, strict=True)) | settings

    loss = lambda arrays: jnp.sum(jaxops.attention(**named(arrays)) * weights)  # noqa: E731
    for i, gradient in enumerate(jax.jit(jax.grad(loss))(arrays)):
        step = 1e-6 * f64(normal(6 + i, *gradient.shape))
        moved = [[*arrays[:i], arrays[i] + sign * step, *arrays[i + 1 :]] for sign in (1, -1)]
        ahead, behind = (np.sum(oracle(**named(x))[0] * weights) for x in moved)
        np.testing.assert_allclose(np.sum(f64(gradient) * step), (ahead - behind) / 2, rtol=1e-3)


def test_gradients_under_vmap_where_rows_skip_different_tiles():
    def total(*arrays, lengths):
        return jaxops.attention(*arrays, key_value_seq_lengths=lengths).sum()

    arrays, lengths = inputs(2, 2, 600, width=4), np.int32([30, 590])
    mapped = jax.grad(lambda *x: jax.vmap(total)(*x, lengths=lengths).sum(), 1)
    assert_close(jax.jit(mapped)(*arrays), jax.jit(jax.grad(total, 1))(*arrays, lengths=lengths))


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "gradient"])
def test_plain_jax_memory_is_linear_in_the_sequence(transform):
    def memory(tokens):
        def total(x):
            mask = jnp.arange(tokens) % 7 > 0
            return jaxops.attention(x, x, x, mask=mask, is_causal=True, implementation="xla").sum()

        x = jax.ShapeDtypeStruct((1, tokens, 2, 64), jnp.float32)
        return compiled(transform(total), x).memory_analysis().temp_size_in_bytes

    assert memory(40960) <= 12 * memory(4096)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU's compiled program")
def test_a_decoding_step_is_only_kernels():
    def step(cache, query, key, value, positions, frequencies):
        cache = cache.append(jaxops.rope(key, positions, frequencies), value)
        return cache, jaxops.attention(query, cache, is_causal=True)

    cache = jaxops.KVCache.create(1, 100, 2, 16)
    arguments = cache, *inputs(1, 1, 1), np.int32([[0]]), normal(0, 8)
    text = compiled(step, *arguments, donate_argnums=0).as_text()
    assert text.count("custom-call(") == 3
    assert " fusion(" not in text and " copy(" not in text


def test_vmap_over_queries_copies_neither_cache_nor_mask():
    _, key, value = inputs(1, 1, 4096)
    cache, mask = cache_of(key, value, jnp.float32), normal(3, 4096) > 0
    queries = normal(0, 64, 1, 1, 4, 16)
    function = jax.vmap(lambda q, c, m: jaxops.attention(q, c, mask=m), (0, None, None))
    program = compiled(function, queries, cache, mask)
    assert program.memory_analysis().temp_size_in_bytes < 16 * key.nbytes
    expected, _ = oracle(queries.swapaxes(0, 1)[:, :, 0], key, value, mask=mask)
    assert_close(program(queries, cache, mask)[:, 0, 0], expected[0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"query": normal(0, 4, 16)}, ValueError, r"query must have shape .* got \[4, 16\]"),
        ({"key": normal(0, 1, 5, 2, 16)}, ValueError, r"key must have shape \[2, S, K, 16\]"),
        ({"key": normal(0, 2, 5, 3, 16)}, ValueError, "the heads of key must divide .* 4, got 3"),
        ({"value": normal(0, 2, 6, 2, 8)}, ValueError, r"value must have shape \[2, 5, 2, Dv\]"),
        ({"value": None}, TypeError, "value is needed"),
        ({"key": np.ones((2, 5, 2, 16), np.int8)}, TypeError, "key must be float32, .* got int8"),
        (
            {"bias": normal(0, 2, 3, 5)},
            ValueError,
            r"bias must broadcast to .*\[2, n=4, t=3, s=5\]",
        ),
        ({"mask": normal(0, 5)}, TypeError, "mask must be boolean, got float32"),
        ({"query_seq_lengths": [1, 2, 3]}, ValueError, r"query_seq_lengths must .* got \[3\]"),
        ({"kv_indices": [[0]]}, ValueError, r"kv_indices must have shape \[2, t=3, j\]"),
        ({"kv_indices": normal(0, 2, 3, 1)}, TypeError, "kv_indices must hold integers"),
        ({"local_window_size": (1, -1)}, ValueError, "local_window_size must be one or two"),
        ({"segment_ids": np.zeros((2, 3), int)}, ValueError, "for 3 queries and 5 keys, .* a pair"),
        ({"segment_ids": ([0] * 3, [0] * 4)}, ValueError, r"segment_ids must have shape \[2, 5\]"),
        ({"segment_ids": ([0.5] * 3, [0] * 5)}, TypeError, "segment_ids must hold integers"),
        ({"alibi_slopes": normal(0, 2)}, ValueError, r"alibi_slopes must have shape \[n=4\]"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"implementation": "flash"}, ValueError, "implementation must be .*'cudnn', got 'flash'"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    good = dict(zip(("query", "key", "value"), inputs(2, 3, 5), strict=True))
    with pytest.raises(error, match=f"attention: {message}"):
        jaxops.attention(**good | arguments)


def test_a_cache_must_fit_the_query_and_come_alone():
    query, _, value = inputs(2, 3, 5)
    with pytest.raises(ValueError, match=r"cache's keys must have shape \[2, S, K, 16\]"):
        jaxops.attention(query, jaxops.KVCache.create(2, 5, 2, 8))
    with pytest.raises(ValueError, match="a KVCache brings its own value"):
        jaxops.attention(query, jaxops.KVCache.create(2, 5, 2, 16), value)
