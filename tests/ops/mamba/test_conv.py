import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.mamba import oracle
from tests.ops.mamba.marks import EVERY_TEST, both_implementations
from tests.ops.mamba.oracle import assert_matches, conv_inputs
from tests.support import assert_close, assert_same_bits, f64, normal

pytestmark = EVERY_TEST


@pytest.mark.parametrize(
    ("taps", "channels", "length", "dtype", "state_dtype"),
    [
        (1, 3, 2, jnp.float32, jnp.float32),
        (2, 17, 9, jnp.float16, jnp.float16),
        (3, 33, 1, jnp.float32, jnp.bfloat16),
        (4, 531, 600, jnp.float32, jnp.float32),
        (4, 64, 2, jnp.bfloat16, jnp.bfloat16),
        (4, 531, 1, jnp.float32, jnp.float32),
        (4, 32, 1, jnp.bfloat16, jnp.float16),
        (5, 16, 3, jnp.float16, jnp.bfloat16),
        (6, 7, 11, jnp.float32, jnp.float32),
        (7, 18, 1, jnp.bfloat16, jnp.float16),
        (8, 15, 19, jnp.bfloat16, jnp.float32),
    ],
)
def test_matches_float64(implementation, taps, channels, length, dtype, state_dtype):
    inputs = conv_inputs((2, length), channels, taps, dtype) | {"activation": "silu"}
    state = normal(9, 2, taps + 1, channels, dtype=state_dtype)
    y, new = jaxops.causal_conv1d(**inputs, state=state)
    assert (y.dtype, new.dtype) == (dtype, state_dtype)
    assert_matches((y, new), oracle.conv(**inputs, state=state), state)


@both_implementations
def test_the_last_tap_meets_the_newest_token(implementation):
    x, weight = np.float16([[[1], [2], [3]]]), np.float32([[100, 10, 1]])
    y, state = jaxops.causal_conv1d(x, weight)
    assert_same_bits(y, np.float16([[[1], [12], [123]]]))
    assert_same_bits(state, np.float16([[[2], [3]]]))
    y, state = jaxops.causal_conv1d_update(state, np.float16([[4]]), weight)
    assert_same_bits(y, np.float16([[234]]))
    assert_same_bits(state, np.float16([[[3], [4]]]))


@both_implementations
def test_short_sequences_beside_a_long_one(implementation):
    inputs, state = conv_inputs((2100,), 3, 8), normal(9, 4, 7, 3)
    bounds = [0, 2, 11, 26, 2100]
    result = jaxops.causal_conv1d(**inputs, state=state, cu_seqlens=bounds)
    assert_matches(result, oracle.conv(**inputs, state=state, cu_seqlens=bounds), state)


@both_implementations
def test_rejected_drafts_leave_the_history(implementation):
    weight, state = np.float32([[1000, 100, 10, 1]]), np.float32([1, 2, 3, 0, 0]).reshape(1, 5, 1)
    drafts = np.float32([4, 5, 6]).reshape(1, 3, 1)
    _, state = jaxops.causal_conv1d_update(state, drafts, weight, num_accepted=[1])
    np.testing.assert_array_equal(state.ravel(), [2, 3, 4, 5, 6])
    for accepted, expected in [(1, 2349), (2, 3459), (3, 4569)]:
        y, _ = jaxops.causal_conv1d_update(state, [[9.0]], weight, num_accepted=[accepted])
        assert y.item() == expected


@both_implementations
def test_strided_and_transposed_inputs(implementation):
    x, weight = normal(0, 6, 10, 2).T[:, ::2], normal(1, 4, 6).T
    state = normal(2, 6, 3, 2).T
    transposing = jax.jit(lambda x, w, s: jaxops.causal_conv1d(x.T, w.T, state=s.T))
    expected = oracle.conv(x, weight, state=state)
    assert_matches(jaxops.causal_conv1d(x, weight, state=state), expected, state)
    assert_matches(transposing(x.T, weight.T, state.T), expected, state)


def test_float64_stays_float64():
    inputs = jax.tree.map(f64, conv_inputs((2, 5), 3, 4))
    with jax.enable_x64():
        y, state = jaxops.causal_conv1d(**inputs)
    assert_close(y, oracle.conv(**inputs, state=np.zeros(state.shape))[0], 1e-14)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": normal(0, 6)}, ValueError, r"x must have shape \[b, L, C\], got \[6\]"),
        ({"weight": normal(0, 4, 6)}, ValueError, r"weight must have shape \[C=6, W\], got \[4, 6"),
        ({"weight": normal(0, 6, 0)}, ValueError, "weight must have at least one tap"),
        ({"bias": normal(0, 5)}, ValueError, r"bias must have shape \[C=6\], got \[5\]"),
        ({"state": normal(0, 2, 6, 3)}, ValueError, r"state must have shape \[slots, columns, C=6"),
        ({"state": normal(0, 2, 2, 6)}, ValueError, "state must have at least 3 columns"),
        ({"num_accepted": [1, 1]}, ValueError, "state must have at least 7 columns"),
        ({"activation": "relu"}, ValueError, "activation must be None or 'silu', got 'relu'"),
        ({"x": np.ones((2, 5, 6), np.int32)}, TypeError, "x must be float32, .* got int32"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    good = conv_inputs((2, 5), 6, 4) | {"state": normal(0, 2, 3, 6)}
    with pytest.raises(error, match=f"causal_conv1d_update: {message}"):
        jaxops.causal_conv1d_update(**good | arguments)
