"""The sequence keywords, on all the recurrent ops."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable

import jax
import numpy as np
import pytest

import jaxops
from tests.ops.mamba import oracle
from tests.ops.mamba.marks import EVERY_TEST, both_implementations
from tests.ops.mamba.oracle import assert_matches
from tests.support import assert_close, assert_same_bits, compiled, f64, normal

pytestmark = EVERY_TEST

COUNT, SLOTS, COLUMNS = 4, 33, 4
PER_TOKEN = ("x", "dt", "B", "C", "z", "q", "k", "v", "g", "beta")
WILD = [-(2**63), -(2**31), -2, -1, 2**31 - 1, 2**31, 2**32 + 1, 2**63 - 1]


@dataclasses.dataclass(frozen=True)
class Family:
    prefill: Callable
    update: Callable
    oracle: Callable
    inputs: Callable
    row: tuple  # The shape of one slot.
    slot_per_token: bool


def with_settings(functions, **settings):
    return [functools.partial(function, **settings) for function in functions]


CONV = Family(
    *with_settings(
        [jaxops.causal_conv1d, jaxops.causal_conv1d_update, oracle.conv], activation="silu"
    ),
    inputs=functools.partial(oracle.conv_inputs, channels=16, taps=4),
    row=(3 + COLUMNS - 1, 16),
    slot_per_token=False,
)
SSM = Family(
    *with_settings(
        [jaxops.mamba_chunk_scan, jaxops.selective_state_update, oracle.ssm], dt_softplus=True
    ),
    inputs=oracle.ssm_inputs,
    row=(4, 5, 7),
    slot_per_token=True,
)
DELTA = Family(
    *with_settings(
        [jaxops.gated_delta_rule, jaxops.gated_delta_rule, oracle.delta_rule], normalize=True
    ),
    inputs=functools.partial(oracle.delta_inputs, heads=2, size=32, key_heads=1),
    row=(2, 7, 32),
    slot_per_token=True,
)
families = pytest.mark.parametrize("family", [CONV, SSM, DELTA], ids=["conv", "ssm", "delta"])
# For code that the delta rule only shares, and promises that it makes more strongly.
mamba = pytest.mark.parametrize("family", [CONV, SSM], ids=["conv", "ssm"])
layouts = pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])


def like_y(inputs):
    return inputs["x"] if "x" in inputs else inputs["v"]


def sometimes(rng, values, others):
    """`values`, with about a fifth replaced by any of `others`."""
    return np.where(
        rng.random(np.shape(values)) < 0.2, rng.choice(others, np.shape(values)), values
    )


def random_keywords(rng, packed, width, table, wild):
    """Every keyword at once. No two sequences share a slot."""
    slots, others = rng.permutation(SLOTS)[: 2 * np.prod(table)].reshape(2, *table)
    keywords = {
        "lengths": rng.integers(0, width + 2, COUNT),
        "slots": sometimes(rng, slots, [-1, SLOTS]),
        "dst_slots": sometimes(rng, np.where(rng.random(table) < 0.5, slots, others), [-1, SLOTS]),
    }
    if packed:
        keywords["cu_seqlens"] = np.sort(rng.integers(0, width + 1, COUNT + 1))
    if packed and wild:
        keywords["cu_seqlens"][rng.integers(COUNT + 1)] = rng.integers(width)
    if wild:
        keywords = {name: sometimes(rng, x, WILD) for name, x in keywords.items()}
    return keywords | {"has_initial_state": rng.random(COUNT) < 0.7}


def poison_the_unused(inputs, state, keywords):
    """Fills padding, and the slots of new sequences, with NaN."""
    used = np.zeros(like_y(inputs).shape[: 1 if "cu_seqlens" in keywords else 2], bool)
    for sequence in oracle.sequences(like_y(inputs).shape, state, **keywords):
        for token in sequence.tokens:
            used[token] = True
    for name in inputs.keys() & PER_TOKEN:
        inputs[name][~used] = np.nan
    fresh = np.ravel(keywords["slots"][~keywords["has_initial_state"]])
    state[fresh[(fresh >= 0) & (fresh < SLOTS)]] = np.nan


@families
@layouts
@pytest.mark.parametrize("mode", ["prefill", "update", "speculate"])
def test_random_sequences_match_float64(implementation, family, packed, mode):
    width = (60 if mode == "prefill" else COLUMNS) * (3 if packed else 1)
    table = (COUNT, COLUMNS) if mode == "speculate" and family.slot_per_token else (COUNT,)
    for seed in range(16):
        rng, wild = np.random.default_rng(seed), seed % 2
        inputs = family.inputs((width,) if packed else (COUNT, width), seed=seed)
        keywords = random_keywords(rng, packed, width, table, wild)
        if mode == "speculate":
            accepted = rng.integers(1, COLUMNS + 1, COUNT)
            keywords["num_accepted"] = sometimes(rng, accepted, [0, *WILD]) if wild else accepted
        state = normal(seed, SLOTS, *family.row)
        poison_the_unused(inputs, state, keywords)
        op = family.prefill if mode == "prefill" else family.update
        expected = family.oracle(**inputs, state=state, **keywords)
        assert_matches(op(**inputs, state=state, **keywords), expected, state)


@mamba
@both_implementations
def test_rows_of_their_own_take_lengths_and_fresh_starts(implementation, family):
    inputs, state = family.inputs((4, 40)), normal(9, 4, *family.row)
    keywords = {"lengths": [40, 0, 2, 17], "has_initial_state": [True, False, True, False]}
    expected = family.oracle(**inputs, state=state, **keywords)
    assert_matches(family.prefill(**inputs, state=state, **keywords), expected, state)


@mamba
@both_implementations
def test_without_slots_a_larger_pool_is_used_from_its_start(implementation, family):
    inputs, state = family.inputs((2, 1)), normal(9, 3, *family.row)
    assert_matches(
        family.update(state=state, **inputs), family.oracle(**inputs, state=state), state
    )


@mamba
@both_implementations
def test_any_split_between_prefill_and_decode_agrees(implementation, family):
    total, lines = 60, np.arange(COUNT)[:, None]
    inputs, start = family.inputs((COUNT, total)), normal(9, COUNT, *family.row)
    for seed in range(3):
        rng, state, done = np.random.default_rng(seed), start, np.zeros(COUNT, int)
        y = np.zeros_like(like_y(inputs))
        while (done < total).any():
            op, width = (family.prefill, 40) if rng.random() < 0.3 else (family.update, 1)
            lengths = np.minimum(rng.integers(0, width + 1, COUNT), total - done)
            index = lines, np.minimum(done[:, None] + np.arange(width), total - 1)
            piece = {name: inputs[name][index] for name in inputs.keys() & PER_TOKEN}
            fresh = {"has_initial_state": np.ones(COUNT, bool)}
            outputs, state = op(**inputs | piece, state=state, lengths=lengths, **fresh)
            np.add.at(y, index, np.asarray(outputs))
            done += lengths
        assert_matches((y, state), family.oracle(**inputs, state=start), start)


ON_A_CPU = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a promise of the CPU")


def packed_after_another(op, inputs, state, begin, end, other):
    """Runs tokens [begin, end) through slot 1, after `other` of a neighbour and before padding."""
    index = np.resize(np.r_[:other, begin:end], len(like_y(inputs)) + 20)
    piece = {name: inputs[name][index] for name in inputs.keys() & PER_TOKEN}
    bounds, slots = np.int32([0, other, other + end - begin]), np.int32([0, 1])
    y, state = op(**inputs | piece, state=state, cu_seqlens=bounds, slots=slots)
    return np.asarray(y)[bounds[1] : bounds[2]], state


@ON_A_CPU
@mamba
def test_cuts_at_multiples_of_32_change_no_bit(kernel, family):
    inputs, start = family.inputs((32 * 19 + 17,)), normal(9, 2, *family.row)
    whole, final = packed_after_another(family.prefill, inputs, start, 0, 625, 0)
    state = start
    for other, (begin, end) in enumerate(itertools.pairwise([0, 32, 96, 128, 608, 625])):
        y, state = packed_after_another(family.prefill, inputs, state, begin, end, 5 * other)
        assert_same_bits(y, whole[begin:end])
    assert_same_bits(state[1], final[1])


@ON_A_CPU
@mamba
def test_up_to_8_tokens_have_the_bits_of_decoding(kernel, family):
    inputs, start = family.inputs((625,)), normal(9, 2, *family.row)
    state, steps = start, []
    for t in range(8):
        token = {name: inputs[name][t : t + 1] for name in inputs.keys() & PER_TOKEN}
        y, state = family.update(state=state, **inputs | token, slots=np.int32([1]))
        steps.append(y)
        together, stored = packed_after_another(family.prefill, inputs, start, 0, t + 1, 20 - t)
        assert_same_bits(together, np.concatenate(steps))
        assert_same_bits(stored[1], state[1])


@families
@pytest.mark.parametrize(
    ("tokens", "slots", "keywords"),
    [
        ((2, 0), 2, {}),
        ((0,), 2, {"cu_seqlens": [0, 0, 0]}),
        ((3,), 2, {"cu_seqlens": [0]}),
        ((0, 3), 2, {"slots": []}),
        ((2, 3), 0, {"slots": [0, 1]}),
    ],
)
@both_implementations
def test_nothing_to_do(implementation, family, tokens, slots, keywords):
    inputs, state = family.inputs(tokens), normal(9, slots, *family.row)
    y, new = family.prefill(**inputs, state=state, **keywords)
    assert_same_bits(y, np.zeros_like(like_y(inputs)))
    assert_same_bits(new, state)


@mamba
@both_implementations
def test_traced_64_bit_slots_saturate(implementation, family):
    inputs, state = family.inputs((3, 1)), normal(9, 4, *family.row)
    slots = np.uint64([2, 2**32 + 1, 2**64 - 1])
    with jax.enable_x64():
        result = jax.jit(lambda slots: family.update(state=state, **inputs, slots=slots))(slots)
    assert_matches(result, family.oracle(**inputs, state=state, slots=slots), state)


@families
@both_implementations
@pytest.mark.parametrize("count", [1, 3])
def test_a_donated_pool_is_not_copied(implementation, family, count):
    def step(pool, slots, inputs):
        return family.update(state=pool, **inputs, slots=slots)

    pool, slots = normal(9, 1000, *family.row), np.arange(count)
    program = compiled(step, pool, slots, family.inputs((count, 1)), donate_argnums=0)
    assert program.memory_analysis().temp_size_in_bytes < pool.nbytes // 10
    assert not re.search(r"\[1000,\S* copy\(", program.as_text())


@pytest.mark.parametrize(
    ("family", "mode", "packed"),
    [
        pytest.param(family, mode, packed, id=f"{name}-{mode}-{packed}")
        for name, family in {"conv": CONV, "ssm": SSM, "delta": DELTA}.items()
        for mode, packed in [("prefill", False), ("prefill", True), ("speculate", True)]
        if family is not DELTA or (mode, packed) == ("prefill", True)
    ],
)
def test_gradients_of_plain_jax_are_those_of_the_recurrence(family, mode, packed):
    """Against differences of the oracle, with NaN in all that must not matter."""
    width = 70 if mode == "prefill" else 9
    slots = np.arange(COUNT * COLUMNS).reshape(COUNT, COLUMNS)
    keywords = {
        "lengths": [width, 0, 3, 2],
        "slots": slots if mode == "speculate" and family.slot_per_token else slots[:, 0],
        "has_initial_state": np.array([True, True, False, True]),
    }
    keywords |= {"cu_seqlens": [1, width - 5, width - 5, width - 2, width]} if packed else {}
    keywords |= {"num_accepted": [2, 1, 1, 4]} if mode == "speculate" else {}
    inputs = family.inputs((width,) if packed else (COUNT, width))
    inputs["state"] = normal(9, SLOTS, *family.row)
    poison_the_unused(inputs, inputs["state"], keywords)
    _, _, written = family.oracle(**inputs, **keywords)
    weights = normal(20, *like_y(inputs).shape), normal(21, *written.shape)

    def loss(op, inputs):
        y, state = op(**inputs, **keywords)[:2]
        return (y * weights[0]).sum() + (state[written] * weights[1][written]).sum()

    op = family.prefill if mode == "prefill" else family.update
    op = functools.partial(op, implementation="xla")
    gradients = jax.jit(jax.grad(functools.partial(loss, op)))(inputs)
    for name, gradient in gradients.items():
        direction = f64(normal(22, *gradient.shape))
        moved = [inputs | {name: f64(inputs[name]) + h * direction} for h in (1e-6, -1e-6)]
        slope = (loss(family.oracle, moved[0]) - loss(family.oracle, moved[1])) / 2e-6
        error = abs(np.sum(f64(gradient) * direction) - slope)
        assert error < 1e-4 * np.linalg.norm(gradient), name


@mamba
@both_implementations
def test_vmap_gives_each_member_its_own_pool_and_packing(implementation, family):
    inputs, states = family.inputs((20,)), normal(9, 2, 3, *family.row)
    bounds, slots = np.int32([[0, 14, 20], [2, 3, 19]]), np.int32([[2, 0], [-1, 1]])

    def op(state, bounds, slots):
        return family.prefill(**inputs, state=state, cu_seqlens=bounds, slots=slots)

    y, new = jax.vmap(op)(states, bounds, slots)
    for i in range(2):
        expected = family.oracle(**inputs, state=states[i], cu_seqlens=bounds[i], slots=slots[i])
        assert_close(y[i], expected[0])
        assert_close(new[i], expected[1])


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"lengths": [1]}, ValueError, r"lengths must have shape \[b=2\], got \[1\]"),
        ({"slots": [[0], [1]]}, ValueError, r"slots must have shape \[b=2\], got \[2, 1\]"),
        ({"slots": [0.0, 1.0]}, TypeError, "slots must hold integers"),
        ({"has_initial_state": True}, ValueError, r"has_initial_state must have shape \[b=2\]"),
        ({"cu_seqlens": [0, 2]}, ValueError, r"x must have shape \[T, H, P\]"),
        ({"state": None, "slots": [0, 1]}, ValueError, "name rows of state, which is None"),
        ({"state": normal(0, 1, 4, 5, 7)}, ValueError, "a row for each of the 2 sequences"),
        ({"num_accepted": [1, 1]}, ValueError, r"slots must have shape \[b=2, K\+1\], got None"),
        ({"num_accepted": [1, 1], "slots": [[0], [1]]}, ValueError, "each of the 3 tokens"),
        ({"slot": [0, 1]}, TypeError, "unexpected keyword argument 'slot'"),
    ],
)
def test_bad_keywords_are_named(keywords, error, message):
    good = SSM.inputs((2, 3)) | {"state": normal(0, 2, *SSM.row)}
    with pytest.raises(error, match=f"selective_state_update.*{message}"):
        SSM.update(**good | keywords)
