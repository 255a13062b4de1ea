import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.mamba import oracle
from tests.ops.mamba.marks import EVERY_TEST, both_implementations
from tests.ops.mamba.oracle import assert_matches, ssm_inputs
from tests.support import assert_close, assert_same_bits, f64, normal

pytestmark = EVERY_TEST


def unit(*tokens, heads=1, groups=1):
    """Each token does h = h / 2 + 1 and y = h."""
    return {
        "x": np.ones((*tokens, heads, 1), np.float32),
        "dt": np.ones((*tokens, heads), np.float32),
        "A": np.full(heads, -np.log(2), np.float32),
        "B": np.ones((*tokens, groups, 1), np.float32),
        "C": np.ones((*tokens, groups, 1), np.float32),
    }


def pool(*values):
    return np.float32(values).reshape(-1, 1, 1, 1)


def assert_values(actual, expected):
    np.testing.assert_allclose(np.ravel(actual), expected, rtol=1e-6)


both_ops = pytest.mark.parametrize("op", ["mamba_chunk_scan", "selective_state_update"])


@both_implementations
def test_an_initial_state_decays_from_the_start_of_its_sequence(implementation):
    y, state = jaxops.mamba_chunk_scan(
        **unit(6), chunk_size=4, cu_seqlens=[0, 3, 6], state=pool(0, 8)
    )
    assert_values(y, [1, 1.5, 1.75, 5, 3.5, 2.75])
    assert_values(state, [1.75, 2.75])


@both_ops
@both_implementations
def test_several_tokens_on_a_warm_state(implementation, op):
    _, state = getattr(jaxops, op)(**unit(1, 2), state=pool(0))
    assert_values(getattr(jaxops, op)(**unit(1, 2), state=state)[0], [1.75, 1.875])


@both_ops
@both_implementations
def test_a_new_request_inherits_nothing(implementation, op):
    for stale in 99, np.nan:
        y, state = getattr(jaxops, op)(**unit(1, 1), state=pool(stale), has_initial_state=[False])
        assert (y.item(), state.item()) == (1, 1)


@both_implementations
def test_a_padding_slot_wraps_onto_no_live_one(implementation):
    before = pool(*range(26))
    for padding in 6947, -1, 26, 2**32 + 5:
        y, state = jaxops.selective_state_update(before, **unit(2), slots=np.int64([5, padding]))
        assert_values(y, [3.5, 0])
        assert_values(state[5], [3.5])
        assert_same_bits(np.delete(state, 5), np.delete(before, 5))


@both_ops
@both_implementations
def test_groups_are_runs_of_heads(implementation, op):
    inputs = unit(1, 1, heads=4, groups=2) | {"B": np.float32([1, 2]).reshape(1, 1, 2, 1)}
    assert_values(getattr(jaxops, op)(**inputs, state=None)[0], [1, 1, 2, 2])


@both_implementations
def test_rejected_drafts_leave_the_state(implementation):
    speculation = {"slots": [[0, 1, 2, 3]], "num_accepted": [1]}
    _, state = jaxops.selective_state_update(pool(1, 0, 0, 0), **unit(1, 4), **speculation)
    assert_values(state, [1.5, 1.75, 1.875, 1.9375])
    assert_values(jaxops.selective_state_update(state, **unit(1), **speculation)[0], [1.75])


@pytest.mark.parametrize(
    ("length", "heads", "size", "groups", "state_size", "dtype", "state_dtype"),
    [
        (131, 26, 64, 2, 128, jnp.float32, jnp.float32),
        (37, 3, 81, 3, 17, jnp.bfloat16, jnp.bfloat16),
        (70, 2, 35, 1, 5, jnp.float16, jnp.float32),
        (13, 2, 19, 1, 33, jnp.float32, jnp.float16),
    ],
)
def test_scan_matches_float64(
    implementation, length, heads, size, groups, state_size, dtype, state_dtype
):
    inputs = ssm_inputs((2, length), heads, size, groups, state_size, dtype)
    inputs |= {"D": normal(8, heads, size), "dt_softplus": True, "dt_limit": (0.02, 0.4)}
    state = normal(9, 2, heads, size, state_size, dtype=state_dtype)
    y, new = jaxops.mamba_chunk_scan(**inputs, state=state)
    assert (y.dtype, new.dtype) == (dtype, state_dtype)
    assert_matches((y, new), oracle.ssm(**inputs, state=state), state)


@pytest.mark.parametrize(
    ("length", "size", "state_size", "dtype", "state_dtype", "per_channel"),
    [
        (1, 64, 128, jnp.float32, jnp.float32, ()),
        (1, 19, 33, jnp.bfloat16, jnp.bfloat16, ()),
        (1, 3, 17, jnp.float32, jnp.float16, ("dt", "dt_bias")),
        (1, 17, 16, jnp.float16, jnp.float32, ("A",)),
        (20, 5, 9, jnp.float32, jnp.bfloat16, ("A", "dt", "dt_bias", "D")),
    ],
)
def test_update_matches_float64(
    implementation, length, size, state_size, dtype, state_dtype, per_channel
):
    wide = {
        "A": -np.exp(normal(10, 4, size, state_size)),
        "dt": normal(11, 3, length, 4, size, dtype=dtype),
        "dt_bias": normal(12, 4, size),
        "D": normal(13, 4, size),
    }
    inputs = ssm_inputs((3, length), 4, size, 2, state_size, dtype)
    inputs |= {name: wide[name] for name in per_channel}
    inputs |= {"dt_softplus": True, "dt_limit": (0.02, 0.4)}
    state = normal(9, 3, 4, size, state_size, dtype=state_dtype)
    y, new = jaxops.selective_state_update(state, **inputs)
    assert (y.dtype, new.dtype) == (dtype, state_dtype)
    assert_matches((y, new), oracle.ssm(**inputs, state=state), state)


def test_any_decay_matches_the_recurrence(implementation):
    """After a huge step, a difference of running sums would lose the small ones."""
    inputs = ssm_inputs((1, 90)) | {"dt_bias": None, "z": None}
    steps = np.abs(inputs["dt"]) / 20
    state = normal(9, 1, 4, 5, 7)
    for huge in 1e4, 3e38:
        steps[0, [3, 41]], inputs["x"][0, [3, 41]] = huge, 0
        inputs |= {"dt": steps, "A": np.float32([-1, -7, 0, -0.01])}
        result = jaxops.mamba_chunk_scan(**inputs, state=state)
        assert_matches(result, oracle.ssm(**inputs, state=state), state)
    inputs["dt"] = normal(1, 1, 90, 4) / 20  # A negative step makes the state grow.
    result = jaxops.mamba_chunk_scan(**inputs, state=state)
    assert_matches(result, oracle.ssm(**inputs, state=state), state)


def test_softplus_keeps_tiny_and_huge_steps(implementation):
    inputs = unit(1, heads=200) | {"dt": np.linspace(-80, 119, 200, dtype=np.float32)[None]}
    y, _ = jaxops.selective_state_update(None, **inputs, dt_softplus=True)
    np.testing.assert_allclose(y[..., 0], np.logaddexp(f64(inputs["dt"]), 0), rtol=1e-5)


def test_nan_reaches_no_earlier_token(implementation):
    for name in "x", "dt", "B", "C":
        inputs, state = ssm_inputs((1, 45)) | {"dt_softplus": True}, normal(9, 1, 4, 5, 7)
        inputs[name][0, 22].flat[0] = np.nan
        with np.errstate(invalid="ignore"):
            expected = oracle.ssm(**inputs, state=state)
        assert_matches(jaxops.mamba_chunk_scan(**inputs, state=state), expected, state)


@both_implementations
def test_an_empty_state_leaves_only_the_skip(implementation):
    inputs = ssm_inputs((2, 12), state_size=0) | {"z": None}
    y, _ = jaxops.mamba_chunk_scan(**inputs, lengths=[12, 12])
    assert_close(y, inputs["D"][:, None] * inputs["x"])


@both_implementations
def test_a_strided_state_and_transposed_inputs(implementation):
    inputs = jax.tree.map(np.asfortranarray, ssm_inputs((2, 1)))
    state = normal(9, 14, 5, 4, 2).T[..., ::2]
    transposing = jax.jit(lambda state: jaxops.selective_state_update(state.T, **inputs))
    assert_matches(transposing(state.T), oracle.ssm(**inputs, state=state), state)


@pytest.mark.parametrize("chunk_size", [1, 7, 256])
def test_chunk_size_changes_only_rounding(chunk_size):
    inputs = ssm_inputs((2, 30)) | {"dt_softplus": True}
    state = np.zeros((2, 4, 5, 7), np.float32)
    result = jaxops.mamba_chunk_scan(**inputs, chunk_size=chunk_size, implementation="xla")
    assert_matches(result, oracle.ssm(**inputs, state=state), state)


def test_float64_stays_float64():
    inputs = jax.tree.map(f64, ssm_inputs((2, 9))) | {"dt_softplus": True}
    with jax.enable_x64():
        y, state = jaxops.mamba_chunk_scan(**inputs)
    assert state.dtype == np.float64
    assert_close(y, oracle.ssm(**inputs, state=np.zeros(state.shape))[0], 1e-13)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": normal(0, 2, 4, 5)}, ValueError, r"x must have shape \[b, L, H, P\], got \[2, 4, 5"),
        ({"dt": normal(0, 2, 3, 4, 5)}, ValueError, r"dt must have shape \[b=2, L=3, H=4\]"),
        ({"A": normal(0, 4, 5, 7)}, ValueError, r"A must have shape \[H=4\], got \[4, 5, 7\]"),
        ({"C": normal(0, 2, 3, 2, 8)}, ValueError, r"C must have shape \[b=2, L=3, G=2, N=7\]"),
        ({"D": normal(0, 4, 6)}, ValueError, r"D must have shape \[H=4, P=5\], got \[4, 6\]"),
        ({"state": normal(0, 2, 4, 7, 5)}, ValueError, r"state must .* \[slots, H=4, P=5, N=7\]"),
        (dict.fromkeys("BC", normal(0, 2, 3, 3, 7)), ValueError, "the groups of B must divide"),
        ({"chunk_size": 0}, ValueError, "chunk_size must be at least 1"),
        ({"dt_limit": 1.0}, TypeError, r"dt_limit must be None or \(low, high\)"),
        ({"dt_limit": (1, 0)}, ValueError, "dt_limit must have low <= high"),
        ({"dt": np.ones((2, 3, 4), np.int32)}, TypeError, "dt must be float32, .* got int32"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=f"mamba_chunk_scan: {message}"):
        jaxops.mamba_chunk_scan(**ssm_inputs((2, 3)) | arguments)
