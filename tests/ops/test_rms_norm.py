import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import FLOATS, assert_close, f64, normal

pytestmark = pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16")


def oracle(x, weight, eps=1e-6, gate=None, groups=1):
    h = f64(x)
    if gate is not None:
        h = h * f64(gate) * (0.5 + 0.5 * np.tanh(f64(gate) / 2))
    h = h.reshape(*x.shape[:-1], groups, -1)
    h = h / np.sqrt(np.mean(h * h, axis=-1, keepdims=True) + eps)
    return h.reshape(x.shape) * f64(weight)


@pytest.mark.parametrize("width", [1, 15, 33, 4097])
@pytest.mark.parametrize("dtype", FLOATS)
def test_matches_float64(implementation, dtype, width):
    x, weight = normal(0, 7, width, dtype=dtype), normal(1, width, dtype=jnp.bfloat16)
    result = jaxops.rms_norm(x, weight, eps=1e-3)
    assert result.dtype == dtype
    assert_close(result, oracle(x, weight, eps=1e-3))


@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("dtype", FLOATS)
def test_gate_comes_before_the_norm_of_each_group(implementation, dtype, groups):
    x, weight = normal(0, 2, 5, 57, dtype=dtype), normal(1, 57)
    gate = (normal(2, 2, 5, 57) * 30).astype(dtype)
    result = jaxops.rms_norm(x, weight, gate=gate, groups=groups)
    assert_close(result, oracle(x, weight, gate=gate, groups=groups))


def test_the_weight_may_be_left_out(implementation):
    x = normal(0, 3, 38)
    assert_close(jaxops.rms_norm(x, groups=2), oracle(x, 1, groups=2))


def test_float16_squares_do_not_overflow(implementation):
    x = np.full((2, 64), 60000, np.float16)
    np.testing.assert_array_equal(jaxops.rms_norm(x, np.ones(64, np.float16)), 1)


def test_nan_stays_in_its_row(implementation):
    x = normal(0, 3, 20)
    x[1, 19] = np.nan
    assert_close(jaxops.rms_norm(x, normal(1, 20)), oracle(x, normal(1, 20)))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weight": normal(0, 7)}, ValueError, r"weight must have shape \[d=8\], got \[7\]"),
        ({"weight": normal(0, 2, 8)}, ValueError, r"weight must have shape \[d=8\], got \[2, 8\]"),
        ({"gate": normal(0, 3, 8)}, ValueError, r"gate must have shape \[2, d=8\], got \[3, 8\]"),
        ({"x": np.float32(1)}, ValueError, r"x must have shape \[\.\.\., d\], got \[\]"),
        ({"x": np.ones((2, 8), np.int32)}, TypeError, "x must be float32, .* got int32"),
        ({"groups": 3}, ValueError, "groups must divide"),
        ({"implementation": "fast"}, ValueError, "implementation must be .* got 'fast'"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=f"rms_norm: {message}"):
        jaxops.rms_norm(**{"x": normal(0, 2, 8), "weight": normal(1, 8)} | arguments)
