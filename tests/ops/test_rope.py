import numpy as np
import pytest

import jaxops
from tests.support import FLOATS, assert_close, assert_same_bits, f64, normal

pytestmark = pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16")


def oracle(x, positions, frequencies, interleaved=False):
    pairs, out = len(frequencies), f64(x)
    angles = f64(np.float32(positions)[..., None, None] * np.float32(frequencies))
    real = np.arange(pairs) * (2 if interleaved else 1)
    imaginary = real + (1 if interleaved else pairs)
    turned = (out[..., real] + 1j * out[..., imaginary]) * np.exp(1j * angles)
    out[..., real], out[..., imaginary] = turned.real, turned.imag
    return out


def frequencies_for(pairs):
    return np.float32(1e4 ** -(np.arange(pairs) / pairs))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("dtype", "width", "pairs"), list(zip(FLOATS, (64, 41, 38), (32, 9, 19), strict=True))
)
def test_matches_float64(implementation, dtype, width, pairs, interleaved):
    x, frequencies = normal(0, 2, 70, 3, width, dtype=dtype), frequencies_for(pairs)
    positions = np.random.default_rng(1).integers(0, 200_000, (2, 70))
    result = jaxops.rope(x, positions, frequencies, interleaved=interleaved)
    assert_close(result, oracle(x, positions, frequencies, interleaved), 1e-6)
    assert_same_bits(result[..., 2 * pairs :], x[..., 2 * pairs :])


def test_extreme_positions_broadcast_over_the_batch(implementation):
    x, frequencies = normal(0, 2, 5, 1, 32), frequencies_for(16)
    result = jaxops.rope(x, [0, -3, 2**24 + 1, -(2**31), 2**40], frequencies)
    assert_close(result, oracle(x, [0, -3, 2**24 + 1, -(2**31), 2**31 - 1], frequencies), 1e-6)
    np.testing.assert_array_equal(result[:, 0], x[:, 0])


@pytest.mark.parametrize("positions", [[0.25, -7.5, 1000.125], np.float16([0.25, -7.5, 100.125])])
def test_positions_may_be_floats(implementation, positions):
    x, frequencies = normal(0, 3, 2, 32), frequencies_for(16)
    assert_close(jaxops.rope(x, positions, frequencies), oracle(x, positions, frequencies), 1e-6)


@pytest.mark.parametrize(("dtype", "interleaved"), [(FLOATS[0], False), (FLOATS[2], True)])
def test_a_stacked_projection_is_cut_normed_and_turned(implementation, dtype, interleaved):
    x, frequencies, weight = normal(0, 5, 7, 22, dtype=dtype), frequencies_for(9), normal(1, 22)
    how = np.arange(5) * 3, frequencies
    query, key, value = jaxops.rope_qkv(
        x, *how, 2, key_norm=weight, eps=0.1, interleaved=interleaved
    )
    keys = f64(x[:, 3:5])
    keys = (keys * weight / np.sqrt(np.mean(keys**2, -1, keepdims=True) + 0.1)).astype(dtype)
    assert_close(query, oracle(x[:, :3], *how, interleaved), 1e-6)
    assert_close(key, oracle(keys, *how, interleaved), 1e-6)
    assert_same_bits(value, x[:, 5:])
    with pytest.raises(ValueError, match=r"x \[5, 7, 22\] cannot have 4 heads of keys"):
        jaxops.rope_qkv(x, *how, 4)


def test_no_frequencies_turn_nothing(implementation):
    x = normal(0, 3, 2, 5)
    assert_same_bits(jaxops.rope(x, [1, 2, 3], np.zeros(0, np.float32)), x)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"frequencies": normal(0, 5)}, ValueError, "frequencies must number at most half .* 5"),
        ({"positions": [1, 2]}, ValueError, r"positions must broadcast to shape \[3\], got \[2\]"),
        ({"positions": [True, False, True]}, TypeError, "positions must hold integers"),
        ({"x": normal(0, 8)}, ValueError, r"x must have shape \[\.\.\., n, d\], got \[8\]"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    good = {"x": normal(0, 3, 2, 8), "positions": [0, 1, 2], "frequencies": normal(1, 4)}
    with pytest.raises(error, match=f"rope: {message}"):
        jaxops.rope(**good | arguments)
