import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ref_ragged_paged_attention

import jaxops
from tests.ops.attention_oracle import INT8_TOLERANCE, cache_of, inputs, oracle
from tests.ops.paged_oracle import Paged, bounds_of
from tests.support import assert_close, assert_same_bits, compiled, f64, needs_cpu_kernels, normal

pytestmark = pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16")

ON_A_CPU = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a promise of the CPU")
PER_HEAD = {"alibi_slopes": np.float32([0.5, 0.1, 0.02, 0]), "sinks": np.float32([-3, 0, 2, 6])}


def mixed(**settings):
    """A step, a prompt, nothing, a draft, a short and a long chunk, a first token, and padding."""
    lengths, counts = [590, 45, 30, 77, 300, 200, 1], [1, 45, 0, 5, 20, 140, 1]
    return Paged(lengths, counts, tokens=216, **settings)


def attend(paged, pool=None, layout=None, **settings):
    pool = paged.pool() if pool is None else pool
    return jaxops.paged_attention(
        paged.query, pool, *(layout or paged.layout), **settings, return_residual=True
    )


def assert_both_close(results, expected, tolerance=1e-5):
    for actual, right in zip(results, expected, strict=True):
        assert_close(actual, right, tolerance)


@pytest.mark.parametrize(
    ("dtype", "page_size", "width"),
    [
        (jnp.float32, 16, 16),
        (jnp.bfloat16, 1, 19),
        (jnp.float16, 3000, 16),
        pytest.param(jnp.int8, 7, 32, marks=pytest.mark.same_kernels_on("avx512_bf16")),
    ],
)
def test_prompts_and_steps_in_one_call(implementation, dtype, page_size, width):
    paged = mixed(page_size=page_size, width=width, value_width=2 * width)
    pool = paged.pool(dtype)
    expected = paged.expected(*pool.read(*paged.layout[:2]))
    assert_both_close(attend(paged, pool), expected, INT8_TOLERANCE if dtype == jnp.int8 else 1e-5)


def test_every_option_at_once(implementation):
    paged, settings = mixed(), {"scale": 0.4, "local_window_size": 33}
    function = functools.partial(attend, paged, paged.pool(), softcap=2.0, **PER_HEAD)
    results = jax.jit(function)(**settings)
    assert_both_close(results, paged.expected(softcap=2.0, **PER_HEAD, **settings))


def test_agrees_with_jax_ragged_paged_attention(implementation):
    paged = Paged([40, 21, 9], [1, 21, 3], page_size=8)
    interleaved = np.stack([paged.key, paged.value], axis=3).reshape(*paged.table.shape, 8, 4, 16)
    kv_pages = np.zeros((paged.pages, 8, 4, 16), np.float32)
    kv_pages[paged.table] = interleaved
    table, lengths, bounds = paged.layout
    arguments = paged.query, kv_pages, lengths, table, bounds, np.int32([3])
    settings = {"sm_scale": 0.3, "soft_cap": 1.5, "sliding_window": 12}  # That counts its own key.
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(lambda: ref_ragged_paged_attention(*arguments, **settings))()
    assert_close(attend(paged, scale=0.3, local_window_size=11, softcap=1.5)[0], expected)


def test_nothing_past_a_length_matters_and_padding_gives_zeros(implementation):
    paged = mixed()
    expected = attend(paged)
    past = np.arange(paged.key.shape[1]) >= np.array(paged.lengths)[:, None]
    paged.key[past], paged.value[past], paged.query[212:] = np.nan, np.inf, np.nan
    pool = paged.pool()
    paged.table[past[:, ::16]] = 2**31 - 1
    jax.tree.map(assert_same_bits, attend(paged, pool), expected)
    np.testing.assert_array_equal(expected[0][212:], 0)


def test_the_keys_of_a_page_outside_the_pool_are_hidden(implementation):
    paged = mixed()
    outside = np.random.default_rng(0).random(paged.table.shape) < 0.3
    outside[1, 0] = True  # So some queries have no key at all.
    mask = ~outside.repeat(16, axis=1)
    paged.key[~mask] = paged.value[~mask] = np.nan
    pool = paged.pool()
    paged.table[outside] = np.resize([-1, paged.pages, -(2**31), 2**31 - 1], outside.sum())
    assert_both_close(attend(paged, pool), paged.expected(mask=mask))


def test_wild_lengths_and_bounds(implementation):
    paged = mixed()
    lengths = [592 + 3, 40, -(2**40), 2**40, 0, 200, 1]
    bounds = [-5, 10, 55, 3, 60, 70, 2**31 - 1, 0]
    out, _ = attend(paged, layout=(paged.table, lengths, bounds))

    def alone(queries, i, keys, **settings):
        tokens = paged.key[[i], :keys], paged.value[[i], :keys]
        return oracle(paged.query[None, queries], *tokens, **settings)[0][0]

    expected = np.zeros(out.shape)
    expected[:7] = alone(slice(7), 0, 592, is_causal=True)  # Three more lie past the table.
    expected[7:10] = alone(slice(7, 10), 0, 592)
    expected[15:55] = alone(slice(15, 55), 1, 40, is_causal=True)  # Five come before the first key.
    expected[55:60] = alone(slice(55, 60), 3, 592)
    expected[70:] = alone(slice(70, None), 5, 200, is_causal=True)
    assert_close(out, expected)


@pytest.mark.parametrize(("tokens", "count", "columns"), [(0, 2, 3), (20, 0, 3), (20, 2, 0)])
def test_empty_axes(implementation, tokens, count, columns):
    layout = np.zeros((count, columns), np.int32), np.full(count, 20), bounds_of([10] * count)
    x = np.ones((tokens, 1, 4), np.float32)
    pool = jaxops.PagedKVCache.create(1, 16, 1, 4, dtype=jnp.int8)
    run = jax.jit(lambda *layout: jaxops.paged_attention(x, pool.write(x, x, *layout), *layout))
    np.testing.assert_array_equal(run(*layout), 0 * x, strict=True)


@ON_A_CPU
def test_each_sequence_has_the_bits_that_it_has_alone_in_a_cache(kernel):
    paged, dtype = mixed(width=32, page_size=5), jnp.int8
    with jaxops.options(threads=3):
        out, _ = attend(paged, paged.pool(dtype), local_window_size=280, **PER_HEAD)
    bounds = paged.layout[2]
    for i in 3, 4, 5:
        cache = cache_of(paged.key[[i]], paged.value[[i]], dtype, [paged.lengths[i]])
        own = slice(bounds[i], bounds[i + 1])
        settings = {"is_causal": True, "local_window_size": 280, **PER_HEAD}
        alone = jax.jit(functools.partial(jaxops.attention, **settings))
        assert_same_bits(out[own], alone(paged.query[None, own], cache)[0])


@ON_A_CPU
def test_sixteen_queries_have_the_bits_of_sixteen_steps_that_share_pages(kernel):
    paged = Paged([520], [16], width=32)
    pool = paged.pool(jnp.int8)
    steps = paged.table.repeat(16, axis=0), np.arange(505, 521), np.arange(17)
    jax.tree.map(assert_same_bits, attend(paged, pool), attend(paged, pool, steps))


@needs_cpu_kernels
@pytest.mark.parametrize(
    ("dtype", "heads"), [(jnp.float16, 2), (jnp.int8, 6), (jnp.bfloat16, 4), (jnp.float32, 18)]
)
def test_where_a_prompt_is_cut_changes_no_bit(kernel, dtype, heads):
    """Nor do its neighbour, the threads, what its pages held, or freeing those behind a window."""
    total, rng = 330, np.random.default_rng(heads)
    paged = Paged([total] * 2, [total] * 2, heads=heads, width=32)
    paged.key[1, :150, :, 3] = paged.key[1, 90:, :, 4] = 0
    fresh = jaxops.PagedKVCache.create(paged.pages, 16, 2, 32, dtype=dtype)
    stale = jax.tree.map(
        lambda x: np.full(x.nbytes, 255, "B").view(x.dtype).reshape(x.shape), fresh
    )
    tokens = paged.query.reshape(2, total, heads, 32), paged.key, paged.value

    @jax.jit
    def step(pool, window, query, key, value, *layout):
        pool = pool.write(key, value, *layout)
        return pool, jaxops.paged_attention(query, pool, *layout, local_window_size=window)

    def in_pieces(pool, window, cuts):
        outs, table = [], paged.table.copy()
        for begin, end in itertools.pairwise([0, *cuts, total]):
            other = rng.integers(40)
            packed = (np.concatenate([x[0, :other], x[1, begin:end]]) for x in tokens)
            padded = (np.resize(x, (total + 40, *x.shape[1:])) for x in packed)
            table[1, : max(begin - window, 0) // 16] = -1
            bounds = bounds_of([other, end - begin])
            pool, out = step(pool, window, *padded, table.copy(), np.int32([other, end]), bounds)
            outs.append(np.asarray(out)[bounds[1] : bounds[2]])
        return np.concatenate(outs)

    for window in 1, 110, total:
        whole = in_pieces(fresh, window, [])
        with jaxops.options(threads=3):
            for cuts in [32, 64, 288], [17, 38, 101, 120, 313]:
                assert_same_bits(in_pieces(stale, window, cuts), whole)


def test_an_int8_pool_keeps_each_sequences_empty_channels_to_itself(implementation):
    """A huge query must find no rounding noise in a channel that its own keys leave empty."""
    paged = Paged([40, 40], [3, 3], width=128, capacity=48)
    pool = paged.pool(jnp.int8)  # Both sequences use every channel, and the first then starts anew.
    paged.query[:3, :, 70], paged.key[0, :40, :, 70] = 1e4, 0
    paged.key[0, 20:, :, 5] = 0  # Only its first chunk uses this one.
    for end in 20, 40:
        tokens = paged.key[0, end - 20 : end], paged.value[0, end - 20 : end]
        pool = pool.write(*tokens, paged.table[:1], [end], [0, 20])
    out, _ = attend(paged, pool)
    assert np.abs(f64(out) - paged.expected()[0]).max() < 3e-2
    assert_close(out, paged.expected(*pool.read(*paged.layout[:2]))[0], INT8_TOLERANCE)


def ring_attention(pool, query, key, value, window=5, chunk=4):
    """Each row's one page holds just a window and a chunk. The rows are [B, chunks, chunk, ...]."""

    def row(pool, *chunks):
        def step(pool, chunk_and_length):
            query, key, value, length = chunk_and_length
            layout = jnp.zeros((1, 99), int), length[None], jnp.array([0, chunk])
            pool = pool.write(key, value, *layout)
            return pool, jaxops.paged_attention(query, pool, *layout, local_window_size=window)

        return lax.scan(step, pool, (*chunks, chunk * jnp.arange(1, len(chunks[0]) + 1)))[1]

    chunked = (x.reshape(len(x), -1, chunk, *x.shape[2:]) for x in (query, key, value))
    return jax.vmap(row, (None, 0, 0, 0))(pool, *chunked).reshape(query.shape)


def test_one_page_named_many_times_is_a_ring(implementation):
    arrays, pool = inputs(2, 24, 24), jaxops.PagedKVCache.create(1, 9, 2, 16, dtype=jnp.float32)
    expected, _ = oracle(*arrays, is_causal=True, local_window_size=5)
    assert_close(jax.jit(ring_attention)(pool, *arrays), expected)


def test_gradients_through_a_ring_match_finite_differences():
    arrays, pool = inputs(2, 16, 16), jaxops.PagedKVCache.create(1, 9, 2, 16, dtype=jnp.float32)
    weights = normal(5, *arrays[0].shape)
    gradients = jax.jit(jax.grad(lambda xs: jnp.sum(ring_attention(pool, *xs) * weights)))(arrays)
    for i, gradient in enumerate(gradients):
        step = 1e-6 * f64(normal(6 + i, *gradient.shape))
        moved = [[*arrays[:i], arrays[i] + sign * step, *arrays[i + 1 :]] for sign in (1, -1)]
        ahead, behind = (
            np.sum(oracle(*x, is_causal=True, local_window_size=5)[0] * weights) for x in moved
        )
        np.testing.assert_allclose(np.sum(f64(gradient) * step), (ahead - behind) / 2, rtol=1e-3)


def test_plain_jax_memory_follows_the_queries_and_not_the_keys():
    pool = jax.eval_shape(lambda: jaxops.PagedKVCache.create(1_000_000, 16, 2, 64))
    query = jax.ShapeDtypeStruct((100_000, 4, 64), jnp.float32)
    layout = np.zeros((4, 100_000 // 16), np.int32), np.zeros(4, int), np.zeros(5, int)
    function = functools.partial(jaxops.paged_attention, implementation="xla")
    memory = compiled(function, query, pool, *layout).memory_analysis()
    assert memory.temp_size_in_bytes < 3 * memory.output_size_in_bytes


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.int8])
def test_write_rounds_as_append_does_and_touches_nothing_else(implementation, dtype):
    _, key, value = inputs(1, 0, 12, value_width=8)
    key[0, 4, 1, 2] = 7e4  # Too large for float16.
    table = [[3, -1, 0], [1, 4, 9], [2, 2, 2]]
    pool = jaxops.PagedKVCache.create(5, 3, 2, 16, value_dim=8, dtype=dtype)
    pool = pool.write(key[0], value[0], table, [7, 7, 0], [1, 7, 10, 11])
    pool = pool.write(key[0], value[0], table, [2, 0, 0], [4, 5, 5, 5])
    places = np.full((5, 3), -1)  # The token that each slot should hold.
    places[3, 1:], places[0, 0], places[4, 1:] = [4, 2], 6, [7, 8]
    stored = pool.read(np.arange(5)[:, None], [3] * 5)
    for actual, rounded in zip(stored, cache_of(key, value, dtype).read(), strict=True):
        expected = np.where(places[..., None, None] < 0, 0, np.asarray(rounded)[0, places])
        assert actual.dtype == rounded.dtype
        np.testing.assert_allclose(f64(actual), f64(expected), atol=0.02 * (dtype == jnp.int8))


def test_a_narrow_pool_refuses_derivatives():
    def total(key):
        pool = jaxops.PagedKVCache.create(1, 4, 1, 8).write(key, key, [[0]], [2], [0, 2])
        return jaxops.paged_attention(key, pool, [[0]], [2], [0, 2]).sum()

    with pytest.raises(ValueError, match=r"PagedKVCache\.write: a cache of float16 would lose"):
        jax.grad(total)(normal(0, 2, 1, 8))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int8])
def test_copy_pages_reads_all_before_it_writes_and_skips_what_is_outside(dtype):
    pool = Paged([96], [1], page_size=16).pool(dtype)
    copied = pool.copy_pages([0, 1, 1, -1, 3, 7, 3], [1, 0, 2, 4, -1, 5, 7])
    for new, old in zip(*map(jax.tree.leaves, (copied, pool)), strict=True):
        assert_same_bits(new, np.asarray(old)[[1, 0, 1, 3, 4, 5, 6]])


@ON_A_CPU
def test_a_loop_that_copies_writes_and_attends_never_copies_the_pool(implementation):
    def run(pool, query, source, *layout):
        def step(_, carry):
            pool, query = carry
            pool = pool.copy_pages(source, source + 1).write(query, query, *layout)
            return pool, jaxops.paged_attention(query, pool, *layout)

        return lax.fori_loop(0, 3, step, (pool, query))

    pool = jax.eval_shape(lambda: jaxops.PagedKVCache.create(100_000, 16, 2, 32, dtype="bfloat16"))
    layout = np.zeros((2, 64), np.int32), np.zeros(2, int), np.zeros(3, int)
    program = compiled(run, pool, normal(0, 20, 2, 32), np.int32([0, 5]), *layout, donate_argnums=0)
    assert program.memory_analysis().temp_size_in_bytes < 100_000 * 16 * 2 * 4 // 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"query": normal(0, 1, 3, 4, 16)}, ValueError, r"query must have shape \[T, N, D=16\]"),
        ({"query": normal(0, 3, 3, 16)}, ValueError, "the pool's heads must divide .* 3, got 2"),
        ({"pool": normal(0, 3)}, TypeError, "pool must be a PagedKVCache, got ndarray"),
        ({"page_indices": [0, 1]}, ValueError, r"page_indices must have shape \[R, columns\]"),
        ({"kv_lengths": [3, 3]}, ValueError, r"kv_lengths must have shape \[R=1\], got \[2\]"),
        ({"cu_seqlens": [3]}, ValueError, r"cu_seqlens must have shape \[R\+1=2\], got \[1\]"),
        ({"sinks": [0.0]}, ValueError, r"sinks must have shape \[n=4\], got \[1\]"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    good = {"query": normal(0, 3, 4, 16), "pool": jaxops.PagedKVCache.create(2, 4, 2, 16)}
    good |= {"page_indices": [[0]], "kv_lengths": [3], "cu_seqlens": [0, 3]}
    with pytest.raises(error, match=f"paged_attention: {message}"):
        jaxops.paged_attention(**good | arguments)


def test_bad_arguments_of_the_pool_are_named():
    pool, key = jaxops.PagedKVCache.create(2, 4, 2, 16), normal(0, 3, 2, 16)
    assert (pool.pages, pool.page_size, pool.kv_heads, pool.dtype) == (2, 4, 2, jnp.float16)
    with pytest.raises(ValueError, match="create: page_size must be from 1 to"):
        jaxops.PagedKVCache.create(2, 0, 2, 16)
    with pytest.raises(ValueError, match=r"create: pages \* page_size \* kv_heads must be under"):
        jaxops.PagedKVCache.create(2**20, 2**10, 2, 16)
    with pytest.raises(ValueError, match=r"write: key must have shape \[T, K=2, D=16\]"):
        pool.write(key[None], key, [[0]], [3], [0, 3])
    with pytest.raises(ValueError, match=r"write: value must have shape \[t=3, k=2, e=16\]"):
        pool.write(key, key[:2], [[0]], [3], [0, 3])
    with pytest.raises(ValueError, match=r"copy_pages: destination must have shape \[n=1\]"):
        pool.copy_pages([0], [0, 1])
    with pytest.raises(ValueError, match=r"read: a stack of \[1\] pools needs jax\.vmap"):
        jax.tree.map(lambda x: x[None], pool).read([[0]], [3])
