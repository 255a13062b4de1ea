import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops._quant import arithmetic
from jaxops._quant.formats import FORMATS
from tests.ops.weights import QUANTIZED, random_blocks
from tests.support import assert_same_bits, f64, normal

pytestmark = pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16")

# The relative error of ggml's encoders on unit normal data, with no importance matrix.
GGML_ERRORS = {"q2_k": 0.29, "q3_k": 0.15, "q4_k": 0.071, "q5_k": 0.036, "q6_k": 0.018}
GGML_ERRORS |= {"iq4_nl": 0.076, "iq4_xs": 0.077, "nvfp4": 0.094}
from_ggml = jaxops.QuantizedArray.from_ggml
BYTE_EXACT = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4"]


@pytest.fixture
def gguf():
    return pytest.importorskip("gguf")


@pytest.mark.parametrize("format", QUANTIZED)
def test_random_bytes_decode_as_in_gguf(implementation, gguf, format):
    layout = FORMATS[format]
    data = np.random.default_rng(0).integers(0, 256, (300, 5 * layout.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.quants.dequantize(data, gguf.GGMLQuantizationType[format.upper()])
    scale = 1 if format == "nvfp4" else None
    q = from_ggml(data.ravel(), format.upper(), expected.shape, global_scale=scale)
    np.testing.assert_array_equal(jaxops.dequantize(q), expected)
    assert_same_bits(q.to_ggml(), data)


@pytest.mark.parametrize("format", QUANTIZED)
def test_implementations_decode_alike(implementation, format):
    q = random_blocks(format, 3, 7, 768)
    expected = np.asarray(jaxops.dequantize(q, implementation="xla")).astype(jnp.bfloat16)
    np.testing.assert_array_equal(f64(jaxops.dequantize(q, jnp.bfloat16)), f64(expected))


def awkward_rows():
    rng = np.random.default_rng(0)
    x = normal(0, 2003, 96) * 10.0 ** rng.integers(-7, 4, (2003, 1))
    x[:500] = x[:500].astype(jnp.bfloat16)
    x[500:800] = rng.integers(-16, 17, (300, 96)) / 2  # Ties, of codes and of the largest value.
    x[800:850, ::32] = 127
    x[900], x[901], x[902] = 0, 1, -3
    powers = np.float32(2) ** np.arange(-20, 20, dtype="f")
    for steps in range(4):  # Where a float32 logarithm rounds up to a whole number.
        largest = (powers.view("i4") - steps).view("f")[:, None]
        x[1000 + 40 * steps :][:40] = largest * np.tile(np.linspace(-0.9, 1, 32), 3)
    return x.astype(np.float32)


@pytest.mark.parametrize("format", BYTE_EXACT)
def test_bytes_equal_ggufs(implementation, gguf, format):
    x = awkward_rows()
    kind, q = gguf.GGMLQuantizationType[format.upper()], jaxops.quantize(x, format)
    with np.errstate(all="ignore"):
        expected = gguf.quants.quantize(x, kind)
        fits = np.isfinite(gguf.quants.dequantize(expected, kind)).all(axis=1)
    assert_same_bits(np.asarray(q.to_ggml())[fits], expected[fits])
    assert np.isnan(jaxops.dequantize(q)[~fits]).all() and fits.mean() > 0.99


@pytest.mark.parametrize("format", GGML_ERRORS)
@pytest.mark.slow
def test_searched_formats_are_as_good_as_ggmls(implementation, format):
    x = normal(0, 131, 512, dtype=jnp.bfloat16)
    x[0], x[1], x[2], x[3] = 0, 0.5, -0.5, abs(x[3]) + 1
    values = f64(jaxops.dequantize(jaxops.quantize(x, format)))
    errors = values - f64(x)
    assert not values[0].any()
    assert np.abs(errors[1:3]).max() < 0.03
    assert errors[3].std() < 3 * GGML_ERRORS[format]
    assert np.linalg.norm(errors[4:]) / np.linalg.norm(f64(x[4:])) < 1.03 * GGML_ERRORS[format]


def test_nvfp4_of_zeros_has_finite_scales(implementation):
    x = np.zeros((4, 32), np.float32)
    for row in 0, 0.01:
        x[0, 16:] = row
        q = jaxops.quantize(x, "nvfp4")
        assert 0 < q.global_scale < np.inf
        np.testing.assert_allclose(jaxops.dequantize(q), x, rtol=1e-6)
        np.testing.assert_array_equal(jaxops.linear(np.ones(32, "f"), q)[1:], 0)


def test_a_quantized_array_is_a_pytree_of_its_rows():
    x = normal(0, 3, 5, 48)
    q = jax.vmap(lambda x: jaxops.quantize(x, "NVFP4"))(x)
    assert (q.shape, q.format, q.nbytes) == ((3, 5, 48), "nvfp4", 3 * 5 * 36 + 3 * 4)
    assert repr(q) == "QuantizedArray(nvfp4, (3, 5, 48))"
    second = jaxops.dequantize(jaxops.quantize(x[1], "nvfp4"))
    assert_same_bits(jaxops.dequantize(q)[1], second)
    assert_same_bits(jaxops.dequantize(jax.tree.map(lambda leaf: leaf[1], q)), second)
    with pytest.raises(ValueError, match="multiple of 64, got 48"):
        q.to_ggml()


@pytest.mark.parametrize("format", sorted({*BYTE_EXACT, *GGML_ERRORS} - {"nvfp4"}))
def test_what_a_block_cannot_hold_is_not_hidden(implementation, format):
    strays = [1e5, -1e5, -1e7, 3e8, 1e12, -1e20, 3e38, np.inf, -np.inf, np.nan]
    x = normal(0, len(strays), 512)
    x[:, 5] = strays
    values = np.asarray(jaxops.dequantize(jaxops.quantize(x, format)))
    lost = ~np.isfinite(values[:, 5])
    np.testing.assert_allclose(values[~lost, 5], x[~lost, 5], rtol=0.3)
    assert np.isnan(values[lost, 5]).all() or format == "mxfp4"
    assert lost[-3:].all() and not lost[0] and np.isfinite(values[:, 256:]).all()


@pytest.mark.parametrize("stray", [np.nan, -np.inf])
def test_nvfp4_does_not_hide_what_is_not_finite(implementation, stray):
    x = normal(0, 4, 32)
    x[1, 5] = stray
    assert np.isnan(jaxops.dequantize(jaxops.quantize(x, "nvfp4"))).all()


@pytest.mark.parametrize("count", [1, 3])
def test_a_stack_of_nvfp4_matrices_can_be_mapped(count):
    stack = jaxops.quantize(normal(0, count, 8, 64), "nvfp4")
    expected = jaxops.dequantize(stack)
    scalar = stack.global_scale[0]
    for q in stack, from_ggml(stack.to_ggml(), "nvfp4", stack.shape, global_scale=scalar):
        assert_same_bits(lax.map(jaxops.dequantize, q), expected)
        assert_same_bits(jax.vmap(jaxops.dequantize)(q), expected)


def test_a_stack_stored_with_one_scale_still_opens():
    stack = jaxops.quantize(normal(0, 3, 8, 64), "nvfp4")
    stored = [np.asarray(stack.to_ggml()), np.asarray(stack.global_scale[0])]
    template = dataclasses.replace(stack, global_scale=jnp.float32(1))
    assert [x.shape for x in jax.tree.leaves(template)] == [x.shape for x in stored]
    q = jax.tree.unflatten(jax.tree.structure(stack), stored)
    assert_same_bits(jaxops.dequantize(q), jaxops.dequantize(stack))


def test_division_is_correctly_rounded():
    rng = np.random.default_rng(0)
    a, b = (rng.integers(70 << 23, 180 << 23, 100_000, np.int32).view("f") for _ in range(2))
    assert_same_bits(jax.jit(arithmetic.divide)(a, -b), a / -b)
    assert_same_bits(jax.jit(lambda a: arithmetic.divide(a, 127))(a), a / np.float32(127))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxops.quantize(normal(0, 2, 48), "q4_0"), ValueError, r"of 32 .*\[2, 48\]"),
        (lambda: jaxops.quantize(normal(0, 64), "q9"), ValueError, "one of q4_0, .* got 'q9'"),
        (lambda: jaxops.quantize(normal(0, 256), "iq2_xs"), ValueError, "can only be read"),
        (lambda: jaxops.dequantize(normal(0, 32)), TypeError, "must be a QuantizedArray"),
        (lambda: from_ggml(np.zeros(17, "u1"), "q4_0", [32]), ValueError, "18 bytes .* got 17"),
        (lambda: from_ggml(np.zeros(18, "i1"), "q4_0", [32]), TypeError, "uint8, got int8"),
        (lambda: from_ggml(np.zeros(18, "u1"), "q4_0", [32], global_scale=2), ValueError, "nvfp4"),
        (lambda: from_ggml(np.zeros(36, "u1"), "nvfp4", [64]), ValueError, "needs global_scale="),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
