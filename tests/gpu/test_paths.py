"""Every path through the GPU kernels, against plain JAX on the CPU.

The sizes are the smallest that reach each path, and little else runs on the GPU, so these tests
are also the ones to run under compute-sanitizer.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.attention_oracle import cache_of, inputs, random_indices, store_int8_unturned
from tests.ops.mamba.oracle import delta_inputs, ssm_inputs
from tests.ops.paged_oracle import Paged
from tests.ops.weights import DENSE, QUANTIZED, on_int8_grid, weight_and_values
from tests.support import assert_close, compiled, kernels_in, normal


@pytest.fixture(autouse=True)
def _prepare_on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def check(function, *arguments, tolerance=1e-5, **keywords):
    """`arguments` and `keywords` are traced."""

    def call(arguments, keywords):
        return function(*arguments, **keywords)

    with jaxops.options(implementation="xla"):
        expected = jax.jit(call)(arguments, keywords)
    on_gpu = jax.device_put((arguments, keywords), jax.devices()[0])
    with jaxops.options(implementation="native"):
        program = compiled(call, *on_gpu)
    assert kernels_in(program)
    for x, y in zip(jax.tree.leaves(program(*on_gpu)), jax.tree.leaves(expected), strict=True):
        if tolerance and jnp.issubdtype(x.dtype, jnp.floating):
            assert_close(x, y, tolerance)
        else:
            np.testing.assert_array_equal(x, y)


@pytest.mark.parametrize(
    ("n", "k"),
    [(50, 6), (200, 32), (1000, 16), (9000, 200), (70001, 50), (70001, 2100), (40000, 20000)],
)
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_top_k(n, k, dtype):
    x = (30 * normal(0, 3, n)).clip(-127, 127).astype(dtype)
    lengths = np.array([n, n // 2 + 1, 3])
    check(functools.partial(jaxops.top_k, k=k), x, lengths=lengths, tolerance=0)


@pytest.mark.parametrize(("n", "k"), [(50, 6), (200, 32), (1000, 300)])
@pytest.mark.parametrize("dtype", ["bfloat16", "int64"])
def test_top_k_of_the_other_sizes_of_element(n, k, dtype):
    with jax.enable_x64():
        test_top_k(n, k, dtype)


# One block, a team, and a row that shared memory cannot hold.
VOCABULARIES = pytest.mark.parametrize("vocabulary", [300, 70001, 500009])


@VOCABULARIES
def test_sampling(vocabulary):
    logits = np.round(6 * normal(0, 4, vocabulary), 1)
    filters = {
        "temperature": np.array([0, 0.7, 1, 1.3]),
        "top_k": np.array([0, 40, 0, 100]),
        "typical_p": np.array([1, 1, 1, 0.8]),
        "top_p": np.array([1, 0.9, 0.6, 1]),
        "min_p": np.array([0, 0, 0, 0.01]),
    }
    check(jaxops.filter_logits, logits, **filters)
    check(jaxops.sample, jax.random.key(0), logits, **filters)


@VOCABULARIES
def test_guidance_and_verification(vocabulary):
    target = 8 * normal(0, 3, 4, vocabulary)
    draft = target[:, :3] + normal(1, 3, 3, vocabulary)
    check(jaxops.apply_guidance, draft[0], target[0, 0], np.array([0, 1.5, -1]))
    for draft_logits in draft, None:
        check(jaxops.speculative_verify, jax.random.key(0), draft.argmax(-1), draft_logits, target)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8"])
@pytest.mark.parametrize("width", [40, 128, 130])
def test_attention_and_append(dtype, width, monkeypatch):
    store_int8_unturned(monkeypatch)
    query, key, value = inputs(2, 3, 700, heads=6, width=width)
    cache = cache_of(key, value, dtype, [690, 5])
    for tokens in 1, 20:
        check(jaxops.KVCache.append, cache, key[:, :tokens], value[:, :tokens])
    attend = functools.partial(jaxops.attention, is_causal=True, return_residual=True)
    check(attend, query, cache)
    check(attend, query, cache, kv_indices=random_indices(0, 2, 3, 700, 100))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_segments_slopes_and_sinks(dtype):
    """Tiles have one id or two, and id 0 comes back after steps that are skipped."""
    query, key, value = inputs(2, 11, 400, dtype=dtype)
    key_ids = np.repeat([[0, 1, 0, 2], [-(2**31), 2**31 - 1, 5, 5]], [70, 200, 100, 30], axis=1)
    query_ids = np.repeat([[0, 2, 7], [2**31 - 1, -(2**31), 5]], [6, 4, 1], axis=1)
    settings = {
        "segment_ids": (query_ids, key_ids),
        "query_seq_lengths": np.array([11, 9]),
        "alibi_slopes": np.float32([0, 0.001, 0.01, 0.1]),
        "sinks": np.float32([-np.inf, -1, 3, 9]),
        "scale": np.float32(0.2),
        "local_window_size": (np.int32(390), np.int32(2)),
    }
    attend = functools.partial(jaxops.attention, return_residual=True)
    check(attend, query, key, value, **settings)
    check(attend, query, key, value, **settings, kv_indices=random_indices(0, 2, 11, 400, 50))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize(
    "paged",
    [
        Paged([300, 9, 45, 70], [1, 0, 1, 1], page_size=7, heads=20, width=72, tokens=4),
        Paged([40, 9, 33, 70], [37, 0, 1, 5], page_size=1, heads=6, tokens=50),
    ],
    ids=["tiles by token", "tiles by sequence"],
)
def test_paged_attention_and_write(dtype, paged, monkeypatch):
    store_int8_unturned(monkeypatch)
    with jaxops.options(implementation="xla"):
        pool = paged.pool(dtype)
    table, lengths, bounds = paged.layout
    table = np.where(np.arange(table.shape[1]) == 5, [[-1], [0], [paged.pages], [2**31 - 1]], table)
    layout = table, lengths, bounds + 1  # There is padding at both ends.
    new = np.maximum(paged.query[:, :2], 0) * (normal(3, paged.tokens, 2, paged.width) > 1)
    check(jaxops.PagedKVCache.write, pool, new, -new, *layout)
    attend = functools.partial(jaxops.paged_attention, return_residual=True)
    check(attend, paged.query, pool, *layout, sinks=normal(4, paged.heads))


SEQUENCES = {
    "cu_seqlens": np.array([0, 70, 70, 71, 95]),
    "slots": np.array([3, 1, 0, -1]),
    "has_initial_state": np.array([True, True, False, True]),
}


@pytest.mark.parametrize(("taps", "channels"), [(4, 520), (3, 131)])
@pytest.mark.parametrize("dtype", DENSE)
def test_convolution(taps, channels, dtype):
    x, weight = normal(0, 100, channels, dtype=dtype), normal(1, channels, taps)
    state = normal(2, 5, taps - 1, channels, dtype=dtype)
    convolve = functools.partial(jaxops.causal_conv1d, activation="silu")
    check(convolve, x, weight, normal(3, channels), state=state, **SEQUENCES)
    check(jaxops.causal_conv1d_update, state, x[:4], weight, slots=SEQUENCES["slots"])


@pytest.mark.parametrize(("head_size", "state_size"), [(64, 128), (72, 24), (5, 13)])
@pytest.mark.parametrize("dtype", DENSE)
def test_state_space_model(head_size, state_size, dtype):
    x, z = normal(0, 2, 100, 4, head_size, dtype=dtype)
    B, C = normal(1, 2, 100, 2, state_size, dtype=dtype)
    arguments = x, np.exp(normal(2, 100, 4) - 2), -np.exp(normal(3, 4)), B, C
    rest = {"D": normal(4, 4), "z": z, "state": normal(5, 5, 4, head_size, state_size)}

    def update(*arguments, state, **keywords):
        return jaxops.selective_state_update(state, *arguments, **keywords)

    for function in jaxops.mamba_chunk_scan, update:
        check(function, *arguments, **rest, **SEQUENCES)


@pytest.mark.parametrize("state_dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("dtype", DENSE)
def test_sixteen_bit_states(dtype, state_dtype):
    arrays = ssm_inputs((2, 35), heads=2, size=24, state_size=128, dtype=dtype)
    state = normal(9, 2, 2, 24, 128, dtype=state_dtype)
    for function in jaxops.mamba_chunk_scan, jaxops.selective_state_update:
        check(functools.partial(function, dt_softplus=True), state=state, **arrays)


@pytest.mark.parametrize("name", ["x", "dt", "B", "C"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nan_reaches_no_earlier_token_of_a_chunk(name, dtype):
    B, C = normal(1, 2, 1, 45, 1, 8, dtype=dtype)
    arrays = {"x": normal(0, 1, 45, 2, 16, dtype=dtype), "B": B, "C": C}
    arrays["dt"] = np.exp(normal(2, 1, 45, 2) - 2)
    arrays[name][0, 22].flat[0] = arrays[name][0, 5].flat[-1] = np.nan
    check(jaxops.mamba_chunk_scan, A=-np.ones(2, np.float32), **arrays)


@pytest.mark.parametrize(("size", "key_size", "dtype"), [(8, 128, "bfloat16"), (5, 13, "float32")])
def test_gated_delta_rule(size, key_size, dtype):
    arrays = delta_inputs((100,), 4, size, 2, key_size, dtype)
    function = functools.partial(jaxops.gated_delta_rule, normalize=True)
    check(function, **arrays, state=normal(9, 5, 4, key_size, size), **SEQUENCES)


@pytest.mark.parametrize("kind", QUANTIZED + DENSE)
def test_weights(kind):
    weight, _ = weight_and_values(kind, 11, 4352 if kind in QUANTIZED else 1031)
    x = on_int8_grid(0, 11, weight.shape[1])

    def everything(x, weight, ids):
        products = [jaxops.linear(x, weight, exact=exact) for exact in (False, True)]
        return products, jaxops.embed(weight, ids)

    check(everything, x, weight, np.array([10, -1, 0, 11]))


@pytest.mark.parametrize("kind", ["q5_0", "bfloat16"])
def test_experts(kind):
    weight, _ = weight_and_values(kind, 3, 11, 96)
    check(jaxops.expert_linear, on_int8_grid(0, 4, 96), weight, np.array([2, -1, 0, 3]))


@pytest.mark.parametrize("layout", ["rows", "tiled"])
def test_nvfp4(layout):
    x = normal(0, 2, 129, 80, dtype=jnp.bfloat16)
    quantize = functools.partial(jaxops.quantize_nvfp4, layout=layout)
    check(quantize, x, tolerance=0)
    check(functools.partial(jaxops.dequantize_nvfp4, layout=layout), *quantize(x), tolerance=0)
