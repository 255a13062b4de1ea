import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.weights import interleaved, on_int8_grid, weight_and_values
from tests.support import FLOATS, assert_close, assert_same_bits, compiled, f64, kernels_in, normal

pytestmark = pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16")

ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu2": lambda x: np.maximum(x, 0) ** 2,
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_over_its_range(implementation, activation):
    x = np.float32([*np.linspace(-20, 20, 801), -80, 80, 1e-20, np.nan])[:, None]
    y = jaxops.fused_linear(x, np.ones((1, 1), "f"), activation=activation, exact=True)
    np.testing.assert_allclose(y, ACTIVATIONS[activation](f64(x)), rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "width", "tokens", "activation", "gated"),
    [("float16", 45, 2, "gelu", False), ("q4_0", 64, 30, "silu", True)],
)
def test_the_steps_in_their_order(implementation, kind, width, tokens, activation, gated):
    weight, values = weight_and_values(kind, 48, width)
    x, residual = normal(0, tokens, width * (1 + gated)), normal(1, tokens, 48)
    norm, bias = normal(2, width, dtype=jnp.bfloat16), normal(3, 48, dtype=jnp.float16)
    steps = {"activation": activation, "gated": gated, "norm": norm, "residual": residual}
    weight = interleaved(weight) if gated else weight
    y = jaxops.fused_linear(x, weight, bias, **steps, eps=0.1, factor=0.3, exact=True)
    h = ACTIVATIONS[activation](f64(x[:, :width])) * (x[:, width:] if gated else 1)
    h *= f64(norm) / np.sqrt((h * h).mean(-1, keepdims=True) + 0.1)
    assert_close(y, residual + 0.3 * (h @ values.T + bias))


@pytest.mark.parametrize(("dtype", "stream"), [(FLOATS[1], FLOATS[0]), (FLOATS[2], FLOATS[1])])
def test_the_result_has_the_dtype_of_the_residual_or_else_of_x(implementation, dtype, stream):
    # Small integers, which no step rounds.
    x, weight, residual = (np.round(normal(0, *shape)) for shape in [(3, 38), (5, 19), (3, 5)])
    expected = 2 * (np.maximum(x[:, :19], 0) ** 2 * x[:, 19:]) @ weight.T

    def both(x, residual):
        steps = {"activation": "relu2", "gated": True, "factor": 2}
        return [jaxops.fused_linear(x, weight, residual=r, **steps) for r in (None, residual)]

    alone, added = jax.jit(both)(x.astype(dtype), residual.astype(stream))
    assert (alone.dtype, added.dtype) == (dtype, stream)
    np.testing.assert_array_equal(f64(alone), expected)
    np.testing.assert_array_equal(f64(added), residual + expected)


@pytest.mark.parametrize(("kind", "out"), [("q4_0", 48), ("float32", 9000)])
def test_rows_that_are_left_out_give_zeros_and_change_no_other(implementation, kind, out):
    weight, _ = weight_and_values(kind, out, 32)
    x, residual, bias = normal(0, 2, 12, 32), normal(1, 2, 12, out), normal(2, out)

    @jax.jit
    def product(x, weight, residual, where):
        return jaxops.fused_linear(x, weight, bias, norm=bias[:32], residual=residual, where=where)

    whole = product(x, weight, residual, np.ones((2, 12), bool))
    assert_close(whole, product(x, weight, residual, None))
    for count in (0, 1, 3, 9, 23):
        where = np.random.default_rng(count).permutation(24).reshape(2, 12) < count
        spoilt, spoilt_residual = (np.where(where[..., None], a, np.nan) for a in (x, residual))
        y = product(spoilt, weight, spoilt_residual, where)
        np.testing.assert_array_equal(y, np.where(where[..., None], whole, 0))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a promise of the CPU")
@pytest.mark.parametrize(("kind", "width"), [("q4_0", 1088), ("q8_0", 576), ("q6_k", 1536)])
def test_a_row_has_the_same_bits_among_any_number_of_others(kernel, kind, width):
    weight, values = weight_and_values(kind, 48, width)
    x, weight = on_int8_grid(0, 70, width), interleaved(weight)
    whole = np.asarray(jaxops.fused_linear(x, weight, where=np.ones(70, bool)))
    assert_close(whole, f64(x) @ values.T)
    for count in range(70):
        y = jaxops.fused_linear(x, weight, where=np.arange(70) < count)
        assert_same_bits(np.asarray(y)[:count], whole[:count])


def test_rows_that_are_left_out_add_nothing_to_gradients():
    x, where = normal(0, 3, 8), np.array([True, False, True])
    parameters = normal(1, 4, 8), normal(2, 4), normal(3, 8)

    def loss(x, weight, bias, norm, where=None):
        y = jaxops.fused_linear(x, weight, bias, activation="silu", norm=norm, eps=0, where=where)
        return jnp.sin(y).sum()

    gradients = jax.jit(jax.grad(loss, (0, 1, 2, 3)))
    of_x, *found = gradients(np.where(where[:, None], x, np.nan), *parameters, where)
    np.testing.assert_array_equal(of_x[1], 0)
    for a, b in zip([of_x[where], *found], gradients(x[where], *parameters), strict=True):
        assert_close(a, f64(b))


def test_where_must_hold_booleans():
    with pytest.raises(TypeError, match="fused_linear: where must hold booleans, got int32"):
        jaxops.fused_linear(normal(0, 2, 8), normal(1, 4, 8), where=np.int32([0, 1]))


@pytest.mark.skipif("fused_linear" not in jaxops.info()["kernels"]["cpu"], reason="not on a CPU")
def test_it_is_one_kernel_whatever_the_default_backend(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    x, weight = jax.device_put((normal(0, 2, 8), normal(1, 4, 8)), jax.devices("cpu")[0])
    program = compiled(lambda x, weight: jaxops.fused_linear(x, weight, norm=x[0]), x, weight)
    assert kernels_in(program) == ["fused_linear"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"activation": "relu"}, "activation must be None or one of 'silu', .* got 'relu'"),
        ({"gated": True}, "gated=True needs an activation"),
        ({"gated": True, "activation": "silu"}, r"x must have shape \[..., 2\*in=128\]"),
        ({"norm": normal(0, 32)}, r"norm must have shape \[64\], got \[32\]"),
        ({"bias": normal(0, 3)}, r"bias must have shape \[48\], got \[3\]"),
        ({"residual": normal(0, 48)}, r"residual must have shape \[2, 48\], got \[48\]"),
        ({"where": np.ones(3, bool)}, r"where must have shape \[2\], got \[3\]"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    weight = interleaved(weight_and_values("q4_0", 48, 64)[0])
    with pytest.raises(ValueError, match=f"fused_linear: {message}"):
        jaxops.fused_linear(normal(0, 2, 64), weight, **arguments)
