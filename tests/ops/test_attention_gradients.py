"""Attention's backward kernel. test_attention.py tests plain JAX's derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.attention_oracle import cache_of, inputs, oracle, random_indices
from tests.support import (
    assert_close,
    assert_same_bits,
    compiled,
    f64,
    kernels_in,
    needs_cpu_kernels,
    normal,
)

pytestmark = [
    needs_cpu_kernels,
    pytest.mark.usefixtures("kernel"),
    pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16"),
]


def named(*arrays, **others):
    return dict(zip(("query", "key", "value"), arrays, strict=True)) | others


def cotangents_of(arrays):
    *tokens, _ = arrays["query"].shape
    out = normal(10, *tokens, arrays["value"].shape[-1], dtype=arrays["query"].dtype)
    return out, normal(11, *tokens)


def pullback(arrays, attend=jaxops.attention, **settings):
    """A compiled function from the arrays and the cotangents of both results to the gradients."""

    def pull(arrays, cotangents):
        run = lambda arrays: attend(**arrays, **settings, return_residual=True)  # noqa: E731
        return jax.vjp(run, arrays)[1](cotangents)[0]

    program = jax.jit(pull).lower(arrays, cotangents_of(arrays)).compile()
    assert "attention_backward" in kernels_in(program)
    return program


def check(arrays, tolerance=2e-5, **settings):
    """Compares each gradient with a difference of the oracle, in a direction of its own."""
    cotangents = cotangents_of(arrays)
    gradients = pullback(arrays, **settings)(arrays, cotangents)

    def loss(arrays):
        pairs = zip(oracle(**arrays, **settings), cotangents, strict=True)
        return sum(np.sum(np.where(np.isinf(y), 0, y) * f64(weight)) for y, weight in pairs)

    for seed, (name, gradient) in enumerate(gradients.items()):
        assert np.isfinite(gradient).all() and gradient.dtype == arrays[name].dtype, name
        direction = f64(normal(20 + seed, *gradient.shape))
        ahead, behind = (
            loss(arrays | {name: f64(arrays[name]) + step * direction}) for step in (1e-6, -1e-6)
        )
        error = abs(np.sum(f64(gradient) * direction) - (ahead - behind) / 2e-6)
        assert error <= tolerance * np.linalg.norm(f64(gradient)) + 1e-6, name
    return gradients


def test_every_option_with_nan_in_the_padding():
    arrays = named(*inputs(2, 60, 210, 4, 2, 20, 33), bias=normal(3, 4, 60, 210))
    arrays |= {
        "alibi_slopes": abs(normal(4, 4)) / 20,
        "sinks": normal(5, 4),
        "scale": np.float32(0.3),
    }
    arrays["query"][1, 41:] = arrays["key"][1, 150:] = arrays["value"][1, 150:] = np.nan
    ids = np.arange(210)[None].repeat(2, 0) // 30 % 2
    gradients = check(
        arrays,
        mask=normal(6, 2, 1, 60, 210) > -1,
        softcap=3.0,
        local_window_size=(110, 5),
        query_seq_lengths=[60, 41],
        key_value_seq_lengths=[210, 150],
        segment_ids=(ids[:, :60], ids),
    )
    assert not gradients["query"][1, 41:].any() and not gradients["key"][1, 150:].any()


@pytest.mark.parametrize("bias", [(1, 1, 110), (2, 1, 110, 110), (4, 110, 1)], ids=str)
def test_a_broadcast_bias_sums_its_gradient(bias):
    arrays = named(*inputs(2, 110, 110, width=4), bias=normal(3, *bias), sinks=normal(4, 4))
    check(arrays, is_causal=True)


def test_chosen_keys_which_may_repeat_or_not_exist():
    indices = random_indices(0, 2, 5, 140, 120)
    indices[:, :, :3], indices[0, 1] = 7, -1
    arrays = named(*inputs(2, 5, 140), bias=normal(3, 5, 140), alibi_slopes=abs(normal(4, 4)) / 20)
    check(arrays, kv_indices=indices, is_causal=True)


def test_queries_that_see_no_key_pass_nothing_on():
    arrays, mask = named(*inputs(2, 20, 30)), np.ones((2, 1, 20, 30), bool)
    mask[0, :, 3] = False
    settings = {"mask": mask, "key_value_seq_lengths": [30, 0]}
    expected = check(arrays, **settings)
    cotangents = cotangents_of(arrays)
    for x in arrays["query"], *cotangents:
        x[0, 3] = x[1] = np.nan
    jax.tree.map(assert_same_bits, pullback(arrays, **settings)(arrays, cotangents), expected)


@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_hidden_keys_and_queries_may_hold_anything(implementation):
    ids, mask, bias = np.zeros((1, 20), np.int32), np.ones((20, 20), bool), np.zeros(20, "f")
    mask[3] = mask[:, 7] = False
    bias[8], key_ids = -np.inf, np.where(np.arange(20) == 9, 1, ids)

    def loss(arrays):
        settings = {"mask": mask, "bias": bias, "segment_ids": (ids, key_ids)}
        return jnp.sum(jaxops.attention(**arrays, **settings, implementation=implementation) ** 2)

    arrays = named(*inputs(1, 20, 20), sinks=normal(3, 4), scale=np.float32(0.3))
    gradient = jax.jit(jax.grad(loss))
    expected = jax.device_get(gradient(arrays))
    arrays["query"][0, 3] = arrays["key"][0, 7:10] = np.nan
    jax.tree.map(assert_close, gradient(arrays), expected)


def test_weights_still_sum_to_one_where_the_residual_has_no_digits_left():
    """As when a padded query has -1e9 added to its every score."""
    arrays = named(*inputs(1, 20, 200))
    arrays["query"][:, :2] = 0  # Or rounding the scores would change the result.
    bias = np.zeros((20, 1), "f") + np.zeros(200, "f")
    hiding = bias.copy()
    hiding[0], hiding[1] = -1e9, np.finfo("f").min
    program = pullback(arrays | {"bias": bias})
    expected, actual = (
        program(arrays | {"bias": x}, cotangents_of(arrays)) for x in (bias, hiding)
    )
    jax.tree.map(assert_close, actual, expected)


def test_16_bit_arrays_are_summed_in_float32():
    query, key, value = inputs(1, 110, 110, dtype=jnp.bfloat16)
    value = value.astype(np.float16) + 100  # The rounded result then says little of the weights.
    check(named(query, key, value, sinks=normal(3, 4) - 9), 1e-2, is_causal=True)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_cache(dtype):
    arrays = named(*inputs(2, 3, 100))
    frozen = dtype == "int8" and cache_of(arrays["key"], arrays["value"], dtype, [100, 9])

    def attend(query, key, value, **settings):
        return jaxops.attention(query, frozen or cache_of(key, value, dtype, [100, 9]), **settings)

    if frozen:
        arrays["key"], arrays["value"] = (np.asarray(x, "f") for x in frozen.read())
    actual = pullback(arrays, attend)(arrays, cotangents_of(arrays))
    expected = check(arrays, key_value_seq_lengths=[100, 9])
    for name in ["query"] if frozen else arrays:
        assert_close(actual[name], expected[name], 1e-3 if frozen else 1e-5)


def test_the_bits_depend_on_neither_threads_nor_timing():
    arrays = named(*inputs(1, 1600, 1600, 8, 2, 8), bias=normal(3, 1600))

    def runs(threads):
        with jaxops.options(threads=threads):
            program = pullback(arrays, is_causal=True, local_window_size=500)
        return [program(arrays, cotangents_of(arrays)) for _ in range(2)]

    first, *others = runs(1) + runs(5)
    for other in others:
        jax.tree.map(assert_same_bits, other, first)


def test_memory_is_linear_in_the_sequence():
    x = jax.ShapeDtypeStruct((1, 40960, 2, 64), jnp.float32)
    program = compiled(jax.grad(lambda x: jaxops.attention(x, x, x, is_causal=True).sum()), x)
    assert kernels_in(program) == ["attention", "attention_backward"]
    assert program.memory_analysis().temp_size_in_bytes < 6 * x.size * 4


@pytest.mark.live
@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "width"), [(1, 2, 2, 7), (333, 6, 2, 64), (1700, 16, 2, 40)]
)
def test_pytorch_agrees(tokens, heads, kv_heads, width):
    import torch

    arrays = named(*inputs(2, tokens, tokens, heads, kv_heads, width))
    ids, lengths = (
        np.sort(normal(3, 2, tokens) > 0.5).astype(np.int32),
        np.array([tokens, tokens // 2]),
    )
    real = np.arange(tokens) < lengths[:, None]
    sees = np.tri(tokens, dtype=bool) & (ids[:, :, None] == ids[:, None]) & real[:, :, None]
    weights, unused = cotangents_of(arrays)
    program = pullback(arrays, is_causal=True, segment_ids=ids, query_seq_lengths=lengths)
    gradients = program(arrays, (weights, 0 * unused))

    tensors = [torch.tensor(f64(x), requires_grad=True) for x in arrays.values()]
    with torch.enable_grad():
        out = torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in tensors), torch.tensor(sees[:, None]), enable_gqa=True
        )
        expected = torch.autograd.grad(out.transpose(1, 2), tensors, torch.tensor(f64(weights)))
    for name, each in zip(arrays, expected, strict=True):
        np.testing.assert_allclose(gradients[name], each.numpy(), atol=1e-5 * max(each.max(), 1))
