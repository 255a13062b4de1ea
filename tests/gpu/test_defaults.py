"""What `implementation=None` runs on a GPU that has been tuned, and that it is right."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops._core.op import Op
from tests.models import tiny
from tests.ops.attention_oracle import cache_of, inputs, oracle
from tests.ops.weights import on_int8_grid, weight_and_values
from tests.support import assert_close, assert_same_bits, compiled, f64, kernels_in, normal
from tests.tuning.support import as_if_won


@pytest.fixture(autouse=True)
def _as_if_tuned():
    def expected_winners(op, kind):
        if op in ("attention", "linear", "expert_linear") and ("prompt" in kind or "many" in kind):
            return Op.declared[op].kernels["cuda"].substitutes
        return ["native"]

    with as_if_won("cuda", expected_winners):
        yield


def uses_cudnn(function, *arguments, **keywords):
    return "__cudnn$fmha" in jax.jit(function).lower(*arguments, **keywords).as_text()


def prompt(keys=200, dtype=jnp.bfloat16):
    return inputs(2, 200, keys, width=64, dtype=dtype)


@pytest.mark.parametrize(
    ("settings", "lengths"),
    [
        ({}, {}),
        ({"is_causal": True, "scale": 0.3}, {}),
        ({"is_causal": True, "local_window_size": 30}, {}),
        ({}, {"key_value_seq_lengths": [77, 0]}),
        ({"is_causal": True}, {"query_seq_lengths": [77, 0], "key_value_seq_lengths": [77, 0]}),
        ({"is_causal": True}, {"query_seq_lengths": [50, 9], "key_value_seq_lengths": [77, 9]}),
    ],
)
def test_prompts_go_to_cudnn(settings, lengths):
    query, key, value = prompt()
    expected, _ = oracle(query, key, value, **settings, **lengths)
    if lengths:
        key[:, 77:] = value[:, 77:] = np.nan
    lengths = {name: np.array(x) for name, x in lengths.items()}
    attend = jax.jit(functools.partial(jaxops.attention, **settings))
    assert uses_cudnn(attend, query, key, value, **lengths)
    assert_close(attend(query, key, value, **lengths), expected, 4e-3)


def test_cudnn_can_be_mapped_differentiated_and_named():
    query, key, value = prompt()
    attend = functools.partial(jaxops.attention, key=key, value=value, is_causal=True)
    expected, _ = oracle(query, key, value, is_causal=True)
    queries = np.stack([-query, query])
    assert uses_cudnn(jax.vmap(attend), queries)
    assert_close(jax.vmap(attend)(queries)[1], expected, 4e-3)
    assert_close(attend(query, implementation="cudnn"), expected, 4e-3)
    assert_close(jax.jvp(attend, (query,), (query,))[0], expected, 4e-3)


@pytest.mark.parametrize(
    ("arrays", "settings"),
    [(prompt(300), {"is_causal": True}), (prompt(), {"softcap": 2}), (prompt(dtype="float32"), {})],
)
def test_prompts_that_cudnn_would_get_wrong_do_not(arrays, settings):
    attend = functools.partial(jaxops.attention, **settings)
    assert not uses_cudnn(attend, *arrays)
    assert_close(attend(*arrays), oracle(*arrays, **settings)[0], 4e-3)


@pytest.mark.parametrize(("tokens", "kernel"), [(16, "linear"), (100, "dequantize")])
@pytest.mark.parametrize(("exact", "tolerance"), [(True, 1e-5), (False, 1e-3)])
@pytest.mark.parametrize("format", ["q4_k", "nvfp4"])
def test_many_tokens_decode_the_matrix_for_xla(format, tokens, kernel, exact, tolerance):
    weight, values = weight_and_values(format, 75, 768)
    x = on_int8_grid(0, tokens, 768)
    program = compiled(functools.partial(jaxops.linear, exact=exact), x, weight)
    assert kernels_in(program) == [kernel]
    assert_close(program(x, weight), f64(x) @ values.T, tolerance)


def test_a_decoding_loop_replays_as_a_graph():
    query, key, value = inputs(2, 1, 600, width=64)
    weight, _ = weight_and_values("q4_0", 9000, 256)

    def step(cache, i):
        cache = cache.append(key[:, :1] * i, value[:, :1] + i)
        logits = jaxops.linear(jaxops.attention(query, cache).reshape(2, 256), weight)
        token = jaxops.sample(jax.random.key(i), logits, top_p=0.9)
        return cache, (token, jaxops.top_k(logits, 300))

    cache, steps = cache_of(key, value, "float16", [500, 3]), jnp.arange(6)
    in_graphs = {"xla_gpu_graph_min_graph_size": 1}
    _, looped = jax.jit(functools.partial(lax.scan, step), compiler_options=in_graphs)(cache, steps)
    alone = jax.jit(step, compiler_options={"xla_gpu_enable_command_buffer": ""})
    for i in steps:
        cache, result = alone(cache, i)
        jax.tree.map(lambda x, y, i=i: assert_same_bits(x[i], y), looped, result)


@pytest.mark.parametrize("name", ["llama", "hybrid-experts"])
@pytest.mark.parametrize("quantize", [None, "q8_0"])
def test_models_match_the_cpu(name, quantize, tmp_path):
    folder = tiny.write(tmp_path, name)

    def run():
        model = jaxops.load(folder, quantize=quantize)
        first, cache = model(tiny.TOKENS[None, :-1], model.init_cache(1, 32, dtype="float32"))
        last, _ = model(tiny.TOKENS[None, -1:], cache)
        reply = jaxops.generate(model, [[3, 1, 4, 1, 5]], max_new_tokens=6, ignore_eos=True)
        return jnp.concatenate([first, last], 1), reply[0].tokens

    with jax.default_device(jax.devices("cpu")[0]):
        expected, expected_tokens = run()
    logits, tokens = run()
    assert [x.device.platform for x in (expected, logits)] == ["cpu", "gpu"]
    # Each platform rounds the inputs of quantised products in its own way.
    assert_close(logits, expected, 0.03 if quantize else 1e-4)
    assert quantize or tokens == expected_tokens


def _assert_within_a_rounding(actual, expected):
    np.testing.assert_allclose(f64(actual), f64(expected), rtol=2**-7, atol=1e-6)


def _tall(row):
    """More than 2**31 elements: zeros, and then `row`."""
    return jnp.zeros((2**31 // row.size + 2, *row.shape), row.dtype).at[-1].set(row)


def _attend(row):
    return jaxops.attention(row[:, :1], row, row)


def _update(state):
    x, B = state[:, :, :, 0], state[:, :1, 0]
    return jaxops.selective_state_update(state, x, jnp.abs(x[..., 0]), -jnp.ones(8), B, B)


def _dequantize(row):
    shape = len(row), row.shape[1] // 17 * 32
    return jaxops.dequantize(jaxops.QuantizedArray.from_ggml(row, "mxfp4", shape), "bfloat16")


@pytest.mark.parametrize(
    ("function", "row"),
    [
        (functools.partial(jaxops.top_k, k=3), normal(0, 65536, dtype=jnp.bfloat16)),
        (functools.partial(jaxops.quantize_nvfp4), normal(0, 65536, dtype=jnp.bfloat16)),
        (_attend, normal(0, 512, 1, 128, dtype=jnp.bfloat16)),
        (_update, normal(0, 8, 64, 128, dtype=jnp.bfloat16)),
        (_dequantize, (np.arange(17 * 4096) % 200).astype(np.uint8)),
    ],
    ids=["top_k", "nvfp4", "attention", "state", "dequantize"],
)
def test_indices_pass_32_bits(function, row):
    with jaxops.options(implementation="native"):
        last = jax.tree.map(lambda y: np.asarray(y[-1:]), jax.jit(function)(jax.jit(_tall)(row)))
        jax.tree.map(_assert_within_a_rounding, last, function(jnp.asarray(row)[None]))
