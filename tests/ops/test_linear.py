import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._quant.formats import FORMATS
from tests.ops.weights import DENSE, QUANTIZED, on_int8_grid, random_blocks, weight_and_values
from tests.support import assert_close, assert_same_bits, compiled, f64, normal

DENSE_ONLY = pytest.mark.same_kernels_on("avx512_vnni")
QUANTIZED_ONLY = pytest.mark.same_kernels_on("avx512_bf16")


def each_slice(function, counts):
    """One program that applies `function` to the first rows of x, for several counts."""
    return jax.jit(lambda x, weight: [function(x[:count], weight) for count in counts])


@pytest.mark.parametrize("format", QUANTIZED)
@QUANTIZED_ONLY
def test_quantised_products_lose_nothing_but_the_rounding_of_x(implementation, format):
    weight, values = weight_and_values(format, 75, 768)
    x = on_int8_grid(0, 23, 768)
    for y in each_slice(jaxops.linear, [1, 23] if implementation == "xla" else [1, 3, 21, 23])(
        x, weight
    ):
        assert_close(y, f64(x[: len(y)]) @ values.T)


@pytest.mark.parametrize(("out", "width"), [(1, 1), (67, 45), (130, 2102)])
@pytest.mark.parametrize("dtype", DENSE)
@DENSE_ONLY
def test_dense_products_for_every_tile_size(implementation, dtype, out, width):
    weight, values = weight_and_values(dtype, out, width)
    x = on_int8_grid(0, 200, width)
    for y in each_slice(jaxops.linear, [1, 2, 5, 9, 10, 13, 14, 15, 16, 17, 200])(x, weight):
        assert_close(y, f64(x[: len(y)]) @ values.T)


@pytest.mark.parametrize("kind", ["q4_0", "q5_k", "nvfp4", "bfloat16"])
def test_exact_keeps_x_and_otherwise_it_is_rounded_finely(implementation, kind):
    weight, values = weight_and_values(kind, 75, 768)
    x = normal(0, 20, 768)
    steps = np.repeat(np.abs(x).reshape(20, -1, 32).max(-1) / 127, 32, axis=-1)
    deviation = np.sqrt(steps**2 / 12 @ values.T**2)  # Of a sum of uniform rounding errors.

    def both(x, weight):
        return jaxops.linear(x, weight, exact=True), jaxops.linear(x, weight)

    for exact, rounded in each_slice(both, [1, 20])(x, weight):
        expected = f64(x[: len(exact)]) @ values.T
        assert_close(exact, expected)
        assert (np.abs(rounded - expected) < 4.5 * deviation[: len(exact)]).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("kind", ["q8_0", "float32"])
def test_the_result_has_the_dtype_of_x(implementation, kind, dtype):
    weight, values = weight_and_values(kind, 37, 96)
    x = on_int8_grid(0, 2, 7, 96).astype(dtype)
    y = jaxops.linear(x, weight, exact=implementation == "xla")  # A GPU's would round the weight.
    assert y.dtype == dtype
    assert_close(y, f64(x) @ values.T)


@pytest.mark.parametrize("kind", ["q8_0", "float32"])
def test_the_bias_is_added_before_the_one_rounding(implementation, kind):
    weight, values = weight_and_values(kind, 37, 96)
    x = np.tile(on_int8_grid(0, 96), (20, 1)).astype(jnp.bfloat16)
    sums = f64(x) @ values.T
    bias = np.float32(-0.999 * sums[0])  # What it leaves is less than a rounding of the sums.
    exact = implementation == "xla"
    for y in each_slice(lambda *xs: jaxops.linear(*xs, bias, exact=exact), [1, 20])(x, weight):
        assert y.dtype == jnp.bfloat16
        assert_close(y, (sums + bias)[: len(y)], 1e-3)


def test_a_global_scale_may_have_been_cast(implementation):
    weight, x = jaxops.quantize(normal(0, 16, 64), "nvfp4"), on_int8_grid(0, 64)
    cast = dataclasses.replace(weight, global_scale=weight.global_scale.astype(jnp.bfloat16))
    assert_close(jaxops.linear(x, cast), f64(jaxops.dequantize(cast)) @ x)


@pytest.mark.parametrize(
    ("format", "codes"),
    [(name, np.s_[2:]) for name in ("q8_0", "q4_0", "q5_0")] + [("q6_k", np.s_[:192])],
)
@QUANTIZED_ONLY
def test_extreme_codes_do_not_saturate(implementation, format, codes):
    data = np.array(random_blocks(format, 33, 256).to_ggml())
    blocks = data.reshape(33, -1, FORMATS[format].block_bytes)
    for row, byte in enumerate([0, 127, 128, 255]):
        blocks[row::4, :, codes] = byte
    if format == "q6_k":
        blocks[..., 192:208] = 128  # The largest scales.
    weight = jaxops.QuantizedArray.from_ggml(data, format, (33, 256))
    x = np.repeat([[1], [-1], [1]], 256, axis=1).astype(np.float32)
    values = f64(jaxops.dequantize(weight, implementation="xla"))
    for y in each_slice(jaxops.linear, [1, 3])(x, weight):
        assert_close(y, f64(x[: len(y)]) @ values.T)


@pytest.mark.parametrize("kind", ["q4_0", "q4_k", "float16"])
def test_zeros_stay_zero_and_nan_stays_in_its_row(implementation, kind):
    weight, _ = weight_and_values(kind, 75, 768)
    x = normal(0, 4, 768)
    x[1], x[2, 700], x[3, 5] = 0, np.nan, np.inf
    y = np.asarray(jaxops.linear(x, weight))
    assert np.isfinite(y[0]).all() and not y[1].any()
    assert np.isnan(y[2]).all() and not np.isfinite(y[3]).any()


@QUANTIZED_ONLY
def test_many_tokens_and_any_thread_count_give_the_same_bits(implementation):
    weight, values = weight_and_values("q4_0", 200, 4096)
    x = on_int8_grid(0, 401, 4096)
    with jaxops.options(threads=1):
        alone = jaxops.linear(x, weight)
    with jaxops.options(threads=5):
        assert_same_bits(jaxops.linear(x, weight), alone)
    assert_close(alone, f64(x) @ values.T)


@pytest.mark.parametrize("width", [16, 80])
@QUANTIZED_ONLY
def test_nvfp4_rows_need_not_fill_a_block(implementation, width):
    weight = jaxops.quantize(normal(1, 21, width) / 50, "nvfp4", implementation="xla")
    values = f64(jaxops.dequantize(weight, implementation="xla"))
    x = on_int8_grid(0, 3, width)
    for y in each_slice(jaxops.linear, [1, 3])(x, weight):
        assert_close(y, f64(x[: len(y)]) @ values.T)


@QUANTIZED_ONLY
def test_joined_projections_keep_their_own_global_scales(implementation):
    ones = np.tile(np.array([0x38] * 4 + [0x22] * 32, np.uint8), (32, 1))
    scales = np.repeat([1 / 1000, 1 / 2000], 16)
    weight = jaxops.QuantizedArray.from_ggml(ones, "nvfp4", (32, 64), global_scale=scales)
    x = (np.arange(64) < 16).astype(np.float32)
    assert_close(jaxops.linear(x, weight), np.repeat([0.016, 0.008], 16))


@QUANTIZED_ONLY
def test_no_implementation_builds_the_whole_matrix(implementation):
    weight = jax.eval_shape(lambda: jaxops.quantize(jnp.zeros((16384, 4096)), "q4_0"))
    program = compiled(jaxops.linear, normal(0, 1, 4096), weight)
    assert program.memory_analysis().temp_size_in_bytes < 16384 * 4096


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "gradient"])
@pytest.mark.parametrize("width", [512, 2048])
def test_plain_jax_unpacks_one_layer_at_a_time(transform, width):
    def layers(x, weights):
        for weight in weights:
            x = jaxops.linear(x, weight, implementation="xla")
        return x.sum()

    weight = jax.eval_shape(lambda: jaxops.quantize(jnp.zeros((width, width)), "q4_k"))
    program = compiled(transform(layers), normal(0, 2, width), [weight] * 6)
    assert program.memory_analysis().temp_size_in_bytes < 4 * width * width


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a promise of the CPU's kernels")
@pytest.mark.parametrize(
    ("kind", "width"),
    [("float32", 45), ("bfloat16", 2118), ("float16", 576), ("q8_0", 96), ("q4_k", 512)],
)
def test_a_row_has_the_same_bits_among_any_others(kernel, kind, width):
    weight, _ = weight_and_values(kind, 70, width)
    x = normal(0, 41, width)
    *fewer, whole = each_slice(jaxops.linear, [1, 5, 12, 41])(x, weight)
    for y in fewer:
        assert_same_bits(y, np.asarray(whole)[: len(y)])


def test_the_reference_covers_a_last_short_slab():
    weight, values = weight_and_values("q8_0", 1100, 4096)
    x = normal(0, 2, 4096)
    assert_close(jaxops.linear(x, weight, implementation="xla"), f64(x) @ values.T)
    gradient = jax.grad(lambda x: jaxops.linear(x, weight).sum())(x)
    assert_close(gradient, np.tile(values.sum(0), (2, 1)))


def test_no_width_gives_zeros(implementation):
    for count in 1, 20:
        np.testing.assert_array_equal(jaxops.linear(normal(0, count, 0), normal(1, 3, 0)), 0)


@pytest.mark.parametrize("kind", ["q4_0", "q4_k", "bfloat16"])
@pytest.mark.parametrize("tokens", [1, 60])
def test_each_row_uses_its_expert(implementation, kind, tokens):
    weight, values = weight_and_values(kind, 7, 45, 256)
    x = on_int8_grid(0, tokens, 3, 256)
    experts = np.minimum(np.random.default_rng(0).geometric(0.5, (tokens, 3)) - 1, 6)
    expected = np.einsum("tki,tkoi->tko", f64(x), values[experts])
    assert_close(jaxops.expert_linear(x, weight, experts), expected)


@QUANTIZED_ONLY
def test_an_expert_that_does_not_exist_gives_zeros(implementation):
    weight, values = weight_and_values("q8_0", 3, 20, 64)
    x = on_int8_grid(0, 5, 64)
    y = jaxops.expert_linear(x, weight, [-1, 3, 2, 2**32 + 1, -(2**63)])
    assert_close(y, (f64(x) @ values[2].T) * (np.arange(5) == 2)[:, None])


@QUANTIZED_ONLY
def test_unchosen_experts_are_not_read_and_each_has_its_scale(implementation):
    data = random_blocks("nvfp4", 3, 20, 64).to_ggml()
    weight = jaxops.QuantizedArray.from_ggml(
        data, "nvfp4", (3, 20, 64), global_scale=[2, np.nan, 3]
    )
    values = f64(jaxops.dequantize(weight, implementation="xla"))
    x, experts = on_int8_grid(0, 4, 64), [2, 0, 2, 2]
    expected = np.einsum("ki,koi->ko", f64(x), values[experts])
    assert_close(jaxops.expert_linear(x, weight, experts), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, w: jaxops.linear(x[:, :5], w), ValueError, r"linear: x must .*in=32.*\[2, 5\]"),
        (lambda x, w: jaxops.linear(x, w, x[0]), ValueError, r"bias must have shape \[4\]"),
        (lambda x, w: jaxops.linear(x, w[0]), ValueError, r"weight must have shape \[out, in\]"),
        (lambda x, w: jaxops.linear(x, w.astype("int8")), TypeError, "weight must be float32"),
        (lambda x, w: jaxops.expert_linear(x, w, [0, 0]), ValueError, r"\[experts, out, in\]"),
        (lambda x, w: jaxops.expert_linear(x, w[None], [0]), ValueError, r"experts must .*\[2\]"),
        (lambda x, w: jaxops.expert_linear(x, w[None], [0.0, 1]), TypeError, "must hold integers"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(normal(0, 2, 32), normal(1, 4, 32))
