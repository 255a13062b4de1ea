"""What is particular to the gated delta rule. test_sequences.py tests its sequence keywords."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.mamba import oracle
from tests.ops.mamba.marks import EVERY_TEST, both_implementations
from tests.ops.mamba.oracle import assert_matches, delta_inputs
from tests.support import assert_close, assert_same_bits, f64, normal

pytestmark = EVERY_TEST


def check(inputs, state, normalize=True, **keywords):
    result = jaxops.gated_delta_rule(**inputs, state=state, normalize=normalize, **keywords)
    with np.errstate(invalid="ignore"):
        expected = oracle.delta_rule(**inputs, state=state, normalize=normalize, **keywords)
    assert_matches(result, expected, state)
    return result


@pytest.mark.parametrize(
    ("length", "heads", "size", "key_heads", "key_size", "dtype", "state_dtype"),
    [
        (67, 2, 128, 1, 128, jnp.float32, jnp.float32),
        (37, 3, 81, 3, 17, jnp.bfloat16, jnp.bfloat16),
        (1, 2, 64, 1, 256, jnp.float32, jnp.float32),
        (1, 6, 32, 2, 33, jnp.float16, jnp.float16),
    ],
)
def test_matches_float64(
    implementation, length, heads, size, key_heads, key_size, dtype, state_dtype
):
    inputs = delta_inputs((1, length), heads, size, key_heads, key_size, dtype)
    o, new = check(inputs, normal(9, 1, heads, key_size, size, dtype=state_dtype))
    assert (o.dtype, new.dtype) == (dtype, state_dtype)


@both_implementations
def test_a_key_written_again_recalls_only_its_new_value(implementation):
    """From no state, a token at a time without the L axis, and with q and k as they are given."""
    key, state, one = np.float32([[[0.6, 0.8]]]), None, np.ones((1, 1), np.float32)
    for value, g, beta, expected in (
        (5, 0, 1, 5),
        (7, 0, 1, 7),
        (1, 0, 0.5, 4),
        (9, -1, 0, 4 / np.e),
    ):
        arguments = 2 * key, key, value * one[None], g * one, beta * one
        o, state = jaxops.gated_delta_rule(*arguments, scale=3, state=state)
        assert_close(o, 6 * expected * one[None])
        assert_close(state, expected * key[..., None])


def test_extreme_values_match_the_recurrence(implementation):
    inputs, state = delta_inputs((1, 70)), normal(9, 1, 4, 7, 5)
    # After a huge step, a difference of running sums would lose the small ones.
    for huge in -1e4, -3e38, -np.inf:
        g = inputs["g"].copy()
        g[0, [3, 4, 41]] = huge
        check(inputs | {"g": g}, state)
    for g in 0, -30, 0.05:
        check(inputs | {"g": np.full_like(inputs["g"], g)}, state)
    # Keys that are alike make the powers of a chunk's triangle huge, though its inverse is small.
    for k, beta in itertools.product([0, 1 + inputs["k"] / 50], [0, 1, 1.9]):
        same = {"k": k + 0 * inputs["k"], "beta": np.full_like(inputs["beta"], beta)}
        check(inputs | same, state)


def test_nan_reaches_only_what_the_recurrence_gives_it(implementation):
    for name in "q", "k", "v", "g", "beta":
        inputs = delta_inputs((1, 70))
        inputs[name][0, 43].flat[0] = np.nan
        o, _ = check(inputs, normal(9, 1, 4, 7, 5))
        assert np.isnan(o[0, 43, 0, 0]) and np.isfinite(o[:, :43]).all()


@pytest.mark.parametrize("size", [64, 35])
def test_any_cut_and_every_draft_has_the_bits_of_decoding(kernel, size):
    inputs, start = delta_inputs((50,), size=size), normal(9, 6, 4, 7, size)

    def run(state, begin, end, before=0, **keywords):
        """Tokens [begin, end), packed after some of a neighbour's and before padding."""
        index = np.resize(np.r_[:before, begin:end], 70)
        piece = {name: x[index] for name, x in inputs.items()}
        bounds = np.int32([0, before, before + end - begin])
        keywords = {"slots": [0, 1], "cu_seqlens": bounds, "normalize": True} | keywords
        o, state = jaxops.gated_delta_rule(**piece, state=state, **keywords)
        return np.asarray(o)[before : bounds[2]], np.asarray(state)

    outputs, pools = [], [start]
    for t in range(50):
        o, pool = run(pools[-1], t, t + 1)
        outputs, pools = [*outputs, o[0]], [*pools, pool]
    for begin, end, before in (0, 50, 0), (3, 40, 20), (7, 12, 1):
        o, pool = run(pools[begin], begin, end, before)
        assert_same_bits(o, outputs[begin:end])
        assert_same_bits(pool[1], pools[end][1])

    drafts = {"slots": [[-1] * 4, [1, 2, 3, 4]]}
    o, pool = run(start, 0, 4, 2, **drafts, num_accepted=[1, 1])
    assert_same_bits(o, outputs[:4])
    o, pool = run(pool, 2, 5, **drafts, num_accepted=[1, 2])  # The last two are taken back.
    assert_same_bits(o, outputs[2:5])
    assert_same_bits(pool[1:4], [pool[1] for pool in pools[3:6]])


def test_a_16_bit_state_is_not_rounded_between_drafts(kernel):
    state = normal(9, 4, 4, 7, 32, dtype=jnp.bfloat16)
    check(delta_inputs((1, 3), size=32), state, slots=[[2, 0, 3]], num_accepted=[2])


def test_float64_stays_float64():
    inputs = jax.tree.map(f64, delta_inputs((1, 3)))
    with jax.enable_x64():
        o, state = jaxops.gated_delta_rule(**inputs)
    assert state.dtype == np.float64
    assert_close(o, oracle.delta_rule(**inputs, state=np.zeros(state.shape))[0], 1e-13)


@pytest.mark.live
@pytest.mark.parametrize("normalize", [False, True])
def test_matches_transformers(implementation, normalize):
    import torch
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

    inputs, state = delta_inputs((2, 150), 4, 128, 2, 128), normal(9, 2, 4, 128, 128)
    inputs["k"] /= 12
    expected = torch_recurrent_gated_delta_rule(
        *(torch.tensor(inputs[name]) for name in ("q", "k", "v", "g", "beta")),
        initial_state=torch.tensor(state),
        output_final_state=True,
        use_qk_l2norm_in_kernel=normalize,
    )
    results = jaxops.gated_delta_rule(**inputs, state=state, normalize=normalize)
    for result, theirs in zip(results, expected, strict=True):
        assert_close(result, theirs.numpy())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"q": normal(0, 2, 7)}, ValueError, r"q must have shape \[b, L, Hk, K\], got \[2, 7\]"),
        ({"k": normal(0, 2, 3, 2, 8)}, ValueError, r"k must have shape \[b=2, L=3, Hk=2, K=7\]"),
        ({"g": normal(0, 2, 3, 2)}, ValueError, r"g must have shape \[b=2, L=3, Hv=4\]"),
        ({"state": normal(0, 2, 4, 5, 7)}, ValueError, r"state must .* \[slots, Hv=4, K=7, V=5\]"),
        (dict.fromkeys("qk", normal(0, 2, 3, 3, 7)), ValueError, "the heads of q and k must div"),
        (dict.fromkeys("qk", normal(0, 2, 3, 2, 0)), ValueError, "q and k must have at least one"),
        ({"cu_seqlens": [0, 2]}, ValueError, r"q must have shape \[T, Hk, K\]"),
        ({"num_accepted": [1, 1]}, ValueError, "with num_accepted, slots must have shape"),
        ({"scale": "auto"}, TypeError, "scale must be a Python number"),
        ({"beta": np.ones((2, 3, 4), np.int32)}, TypeError, "beta must be float32, .* got int32"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=f"gated_delta_rule: {message}"):
        jaxops.gated_delta_rule(**delta_inputs((2, 3)) | arguments)
