import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.sampling_oracle import assert_distributed_as, softmax
from tests.support import normal

pytestmark = pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16")

KEY = np.uint32([0, 1])
ROWS, DRAFTS, VOCABULARY = 20000, 2, 21


def verify(*arguments):
    return tuple(map(np.asarray, jaxops.speculative_verify(KEY, *arguments)))


def one_hot_logits(tokens):
    return np.where(np.arange(10) == np.array(tokens)[..., None], 0, -np.inf).astype(np.float32)


@pytest.mark.parametrize(
    ("dtype", "deterministic"), [(jnp.float32, False), (jnp.bfloat16, False), (jnp.float32, True)]
)
def test_every_place_has_the_targets_distribution(implementation, dtype, deterministic):
    target = normal(0, DRAFTS + 1, VOCABULARY)
    draft = target[:DRAFTS] + normal(1, DRAFTS, VOCABULARY)
    target[:, 3], draft[:, 5] = -np.inf, -np.inf
    target, draft = target.astype(dtype), draft.astype(dtype)
    p, q = softmax(target), softmax(draft)
    if deterministic:
        q = np.eye(VOCABULARY)[p[:DRAFTS].argmax(axis=-1)]
    random = np.random.default_rng(0)
    drafts = np.stack([random.choice(VOCABULARY, ROWS, p=each) for each in q], axis=-1)

    draft_logits = None if deterministic else np.tile(draft, (ROWS, 1, 1))
    tokens, count = verify(drafts, draft_logits, np.tile(target, (ROWS, 1, 1)))
    np.testing.assert_array_equal(tokens >= 0, np.arange(DRAFTS + 1) < count[:, None])
    for place in range(DRAFTS + 1):
        assert_distributed_as(tokens[count > place, place], p[place])
    for place in range(DRAFTS):
        accepted, rate = count > place + 1, np.minimum(p[place], q[place]).sum()
        np.testing.assert_array_equal(tokens[accepted, place], drafts[accepted, place])
        assert_distributed_as(accepted[count > place], np.array([1 - rate, rate]))


@pytest.mark.parametrize("deterministic", [False, True])
def test_greedy_logits_accept_the_matching_prefix(implementation, deterministic):
    drafts = [[7, 2, 9], [7, 3, 9], [0, 2, 9], [7, -1, 9], [7, 2, 2**32 + 9], [7, 10, 9]]
    draft_logits = None if deterministic else one_hot_logits(drafts)
    tokens, count = verify(drafts, draft_logits, one_hot_logits([[7, 2, 9, 4]] * 6))
    np.testing.assert_array_equal(count, [4, 2, 1, 2, 3, 2])
    np.testing.assert_array_equal(tokens, np.where(np.arange(4) < count[:, None], [7, 2, 9, 4], -1))


def test_an_ended_draft_draws_from_the_target_and_not_the_residual(implementation):
    target, draft = normal(0, DRAFTS + 1, VOCABULARY), normal(1, DRAFTS, VOCABULARY)
    logits = [np.tile(x, (ROWS, 1, 1)) for x in (draft, target)]
    tokens, count = verify(np.full((ROWS, DRAFTS), -1), *logits)
    assert (count == 1).all()
    assert_distributed_as(tokens[:, 0], softmax(target[0]))


def test_a_draft_equal_to_the_target_is_always_accepted(implementation):
    target = normal(0, 50, 4, 1001)
    _, count = verify(np.arange(150).reshape(50, 3), target[:, :3], target)
    assert (count == 4).all()


def test_an_empty_draft_is_one_draw(implementation):
    keys = jax.random.split(jax.random.key(0), 2)
    draft = np.zeros((2, 0), np.int32), np.zeros((2, 0, 10), np.float32)
    tokens, count = jaxops.speculative_verify(keys, *draft, one_hot_logits([[3], [8]]))
    np.testing.assert_array_equal(tokens, [[3], [8]])
    np.testing.assert_array_equal(count, [1, 1])


@pytest.mark.parametrize(
    ("draft", "target", "message"),
    [
        ((2, 3, 8), (2, 3, 8), r"target_logits must have shape \[2, 4, V\], got \[2, 3, 8\]"),
        ((2, 3, 9), (2, 4, 8), r"draft_logits must have shape \[2, K=3, V=8\], got \[2, 3, 9\]"),
    ],
)
def test_bad_shapes_are_named(draft, target, message):
    with pytest.raises(ValueError, match=f"speculative_verify: {message}"):
        verify(np.zeros((2, 3), np.int32), normal(0, *draft), normal(0, *target))
