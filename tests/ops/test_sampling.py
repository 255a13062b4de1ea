import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests import compiling
from tests.ops.sampling_oracle import assert_distributed_as, filtered, softmax
from tests.support import FLOATS, assert_close, compiled, normal

pytestmark = pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16")

OFF = {"temperature": 1.0, "top_k": 0, "typical_p": 1.0, "top_p": 1.0, "min_p": 0.0}
# No share is a whole number of equal tokens, where rounding would decide.
SETTINGS = [
    {},
    {"temperature": 0.0},
    {"temperature": 0.6},
    {"top_k": 1},
    {"top_k": 40},
    {"top_k": 10**6},
    {"top_p": 0.0},
    {"top_p": 0.3},
    {"top_p": 0.93, "temperature": 1.7},
    {"min_p": 0.05, "temperature": 0.8},
    {"min_p": 3.0},
    {"typical_p": 0.0},
    {"typical_p": 0.21, "min_p": 0.6},
    {"typical_p": 0.91, "temperature": 1.3},
    {"top_k": 40, "top_p": 0.951, "min_p": 0.05, "temperature": 0.8},
    {"top_k": 300, "typical_p": 0.811, "top_p": 0.911, "min_p": 0.02, "temperature": 2.0},
]
PER_ROW = {name: [row.get(name, off) for row in SETTINGS] for name, off in OFF.items()}
KEY = np.uint32([0, 1])


def kept(logits, **settings):
    result = jaxops.filter_logits(np.float32(logits), **settings)
    return np.flatnonzero(np.asarray(result) > -np.inf).tolist()


def rows_of(row):
    return np.tile(row, (len(SETTINGS), 1))


def check_every_setting(logits, temperature_last=False):
    actual = jaxops.filter_logits(logits, **PER_ROW, temperature_last=temperature_last)
    assert actual.dtype == np.float32
    pairs = zip(logits, SETTINGS, strict=True)
    expected = [filtered(row, **each, temperature_last=temperature_last) for row, each in pairs]
    assert_close(actual, np.stack(expected), 1e-7)


@pytest.mark.parametrize("vocabulary", [1, 13, 2003])
def test_filters_match_a_sort_in_float64(implementation, vocabulary):
    random = normal(0, len(SETTINGS), vocabulary)
    masked = np.where(random < random.max(axis=-1, keepdims=True) - 1.5, -np.inf, random)
    for logits in (
        random,
        random * 6 + 50,
        np.round(random * 2),
        np.sort(random),
        masked,
        random * 0,
    ):
        check_every_setting(logits)


@pytest.mark.parametrize("dtype", FLOATS)
def test_temperature_last(implementation, dtype):
    check_every_setting((normal(1, len(SETTINGS), 777) * 3).astype(dtype), temperature_last=True)


def test_top_p_of_a_large_vocabulary_is_exact_to_a_millionth(implementation):
    logits = normal(0, 3, 151936) * np.float32([[1], [4], [0.1]])
    # Each of the others is too light to change a float32 sum that holds this one.
    logits[2, 0] = 17
    shares = [0.9, 0.95, 0.997]
    result = np.asarray(jaxops.filter_logits(logits, top_p=shares))
    for row, survivors, share in zip(logits, result > -np.inf, shares, strict=True):
        p = softmax(row)
        assert row[survivors].min() >= row[~survivors].max()
        assert share - 1e-6 < p[survivors].sum() < share + p[survivors].min() + 1e-6


def test_a_long_row_is_cut_rightly_where_a_sample_of_it_misleads(implementation):
    logits = normal(0, 4, 20011)
    logits[0], logits[1] = 0, np.round(logits[1])  # No two scores enclose few tokens.
    logits[2, :3], logits[3, :3] = 8, 10  # The least typical have much of the weight.
    for setting in {"top_p": 0.3}, {"top_p": 0.999}, {"typical_p": 0.21}, {"typical_p": 0.61}:
        actual = np.asarray(jaxops.filter_logits(logits, **setting)) > -np.inf
        expected = np.stack([filtered(row, **setting) for row in logits]) > -np.inf
        assert (actual != expected).sum(axis=1).max() <= 1  # Rounding may move the last.


def test_temperature_comes_first_and_min_p_compares_probabilities(implementation):
    logits = np.log([0.5, 0.3, 0.15, 0.05])
    assert kept(logits, temperature=2, top_p=0.7) == [0, 1, 2]
    assert kept(logits, min_p=0.4) == [0, 1]


def test_ties_go_to_the_lower_index(implementation):
    for settings in {"top_k": 2}, {"top_p": 0.5}, {"typical_p": 0.5}:
        assert kept([-0.0, 0.0, -0.0, 0.0], **settings) == [0, 1]
    assert kept([1, 3, 3, 2], temperature=0) == [1]
    assert kept([1, 3, 3, 2], min_p=1) == [1, 2]


def test_one_token_survives(implementation):
    logits = np.tile(np.log(np.float32([0.15] + [0.05] * 17)), (200, 1))
    assert not np.any(jaxops.sample(KEY, logits, top_k=1, top_p=0.8))
    assert not np.any(jaxops.sample(KEY, logits, top_p=0))


def test_logits_that_are_not_finite(implementation):
    def draw(logits):
        return np.asarray(jaxops.sample(KEY, logits, **PER_ROW))

    logits = rows_of(normal(0, 2003))
    nans = np.arange(2003) % 3 == 0
    np.testing.assert_array_equal(
        jaxops.filter_logits(np.where(nans, np.nan, logits), **PER_ROW),
        jaxops.filter_logits(np.where(nans, -np.inf, logits), **PER_ROW),
    )
    assert not nans[draw(np.where(nans, np.nan, logits))].any()
    logits[:, [700, 2002]] = np.inf
    assert set(draw(logits)) == {700, 2002}
    for nothing in -np.inf, np.nan:
        assert not draw(np.full_like(logits, nothing)).any()
        assert np.isneginf(jaxops.filter_logits(np.full_like(logits, nothing), **PER_ROW)).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e-37, 1e38, -1])
def test_no_setting_draws_a_banned_token(implementation, value):
    logits = rows_of(np.where(np.arange(2003) % 5 == 1, normal(0, 2003), -np.inf))
    for name in "temperature", "typical_p", "top_p", "min_p":
        tokens = jaxops.sample(KEY, logits, **PER_ROW | {name: [value] * len(SETTINGS)})
        assert (np.asarray(tokens) % 5 == 1).all()


@pytest.mark.parametrize(("dtype", "last"), [(jnp.float32, False), (jnp.bfloat16, True)])
def test_draws_have_the_filtered_distribution(implementation, dtype, last):
    row = (normal(0, 600) * 2).astype(dtype)
    logits = np.broadcast_to(row, (3, 3000, 600))
    chosen = [SETTINGS[2], SETTINGS[8], SETTINGS[-1]]
    settings = {name: [[each.get(name, off)] for each in chosen] for name, off in OFF.items()}
    with compiling.as_users_do():
        tokens = jaxops.sample(jax.random.key(0), logits, **settings, temperature_last=last)
    assert tokens.dtype == np.int32
    for drawn, each in zip(np.asarray(tokens), chosen, strict=True):
        assert_distributed_as(drawn, softmax(filtered(row, **each, temperature_last=last)))


def test_a_row_with_its_own_key_inverts_its_own_distribution(implementation):
    keys, logits = (
        jax.random.split(jax.random.key(0), len(SETTINGS)),
        normal(0, len(SETTINGS), 2003),
    )
    tokens = jaxops.sample(keys, logits, **PER_ROW)
    uniforms = jax.vmap(jax.random.uniform)(keys)
    for token, uniform, row, each in zip(tokens, uniforms, logits, SETTINGS, strict=True):
        assert token == np.searchsorted(np.cumsum(softmax(filtered(row, **each))), uniform, "right")


def test_plain_jax_sorts_nothing():
    def function(logits, settings):
        return jaxops.sample(KEY, logits, **settings, implementation="xla")

    assert " sort(" not in compiled(function, normal(0, 2, 999), OFF).as_text()


def test_gradients_pass_through_the_survivors():
    def loss(logits, temperature):
        return jaxops.filter_logits(logits, temperature=temperature, top_k=2).clip(-99).sum()

    gradients = jax.grad(loss, (0, 1))(np.float32([1, -np.inf, 3, 2]), 2.0)
    np.testing.assert_allclose(gradients[0], [0, 0, 0.5, 0.5])
    np.testing.assert_allclose(gradients[1], -5 / 4)


@pytest.mark.live
def test_kept_sets_equal_those_of_transformers():
    import torch
    import transformers

    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "typical_p": transformers.TypicalLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    logits = normal(0, 8, 5000) * 3
    for settings in [SETTINGS[i] for i in (2, 4, 7, 8, 9, 12, 13, 14, 15)]:
        expected = torch.from_numpy(logits).double()
        for name, warper in warpers.items():
            expected = warper(settings[name])(None, expected) if name in settings else expected
        assert_close(jaxops.filter_logits(logits, **settings), expected.numpy())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            {"logits": np.ones((2, 0), np.float32)},
            ValueError,
            r"logits must have shape \[\.\.\., V > 0\]",
        ),
        ({"logits": np.ones((2, 8), np.int32)}, TypeError, "logits must be float32"),
        ({"top_p": [0.5] * 3}, ValueError, r"top_p must broadcast to shape \[2\], got \[3\]"),
        ({"top_k": 1.5}, TypeError, "top_k must hold integers"),
        ({"min_p": None}, TypeError, "min_p must be an array, got NoneType"),
        ({"key": 0}, TypeError, "key must be a JAX random key, got int32"),
        ({"key": np.zeros((3, 2), np.uint32)}, ValueError, r"key must have shape \[\] or \[2\]"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=f"sample: {message}"):
        jaxops.sample(**{"key": KEY, "logits": normal(0, 2, 8)} | arguments)
