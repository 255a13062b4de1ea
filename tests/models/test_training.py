"""Whole rows with no cache, and what a model's leaves are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxops
from jaxops._models import uncached
from tests.files import samples
from tests.models import tiny
from tests.support import assert_close, assert_same_bits, f64

pytestmark = pytest.mark.usefixtures("quick_compiles")

# Each segment begins as TOKENS does. An id that comes again is another segment.
SIZES = [[1, 16, 3], [7, 9]]
TOKENS = np.stack([np.concatenate([tiny.TOKENS[:n] for n in x] + [[99] * 4])[:20] for x in SIZES])
ROWS = {
    "segment_ids": np.array([[5] + [2] * 16 + [5] * 3, [0] * 7 + [1] * 9 + [2, 3, 4, 5]]),
    "lengths": np.array([20, 16]),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return jaxops.load(tiny.write(tmp_path_factory.mktemp("llama"), "llama"))


def laid_out(values):
    """From a value for each token but the first of TOKENS."""
    rows = [np.concatenate([[0, *values[: n - 1]] for n in x] + [[0] * 4]) for x in SIZES]
    return np.stack([row[1:20] for row in rows])


@pytest.mark.parametrize("name", ["gemma4", "lfm2"])
def test_packed_rows_match_transformers(tmp_path, name, monkeypatch):
    monkeypatch.setattr(uncached, "_SCORED_AT_ONCE", 16)
    model = jaxops.load(tiny.write(tmp_path, name))
    run = jax.jit(lambda model, kw: model.token_logprobs(TOKENS, return_entropy=True, **kw))
    logprobs, entropies = run(model, ROWS | {"temperature": 0.5})
    expected = log_softmax(f64(tiny.logits(name)) / 0.5, axis=1)
    assert_close(logprobs, laid_out(expected[np.arange(18), tiny.TOKENS[1:]]), 1e-4)
    assert_close(entropies, laid_out(-(np.exp(expected) * expected).sum(1)), 1e-4)


def test_hidden_states_are_what_the_head_reads(llama):
    run = jax.jit(
        lambda model, *x: model.hidden_states(x[0], lengths=x[1], segment_ids=x[2], max_segments=2)
    )
    tokens = np.where(np.arange(20) == 8, -1, TOKENS)
    h = np.asarray(run(llama, TOKENS, ROWS["lengths"], ROWS["segment_ids"]))
    assert_close(
        h[1, 7:16] @ tiny.tensors("llama")["lm_head.weight"].T, tiny.logits("llama")[:9], 1e-4
    )
    assert not h[1, 16:].any() and np.isnan(h[0]).all()  # That row has three segments.
    h = np.asarray(run(llama, tokens, ROWS["lengths"], ROWS["segment_ids"]))
    assert np.isnan(h[1, 8]).all()


def test_a_value_is_the_same_under_grad_with_or_without_remat(tmp_path):
    model = jaxops.load(tiny.write(tmp_path, "llama"), quantize="q4_0")

    def loss(lora, model, remat=True):
        logprobs = model.with_adapter(lora).token_logprobs(TOKENS[:1], remat=remat)
        return logprobs.sum(), logprobs

    lora = tiny.adapter(model, ["v_proj"])
    gradient = jax.jit(jax.grad(loss, has_aux=True), static_argnums=2)
    (first, value), (second, other) = (gradient(lora, model, remat) for remat in (True, False))
    for each in value, other:
        assert_same_bits(each, loss(lora, model)[1])
    assert all(np.asarray(x).all() for x in jax.tree.leaves(first))
    jax.tree.map(assert_close, first, second)


def test_a_backward_pass_keeps_no_logits_and_with_remat_only_the_inputs_of_blocks(llama):
    def kept(remat):
        def backward(model):
            tokens = jnp.zeros((2, 512), jnp.int32)
            return jax.vjp(lambda model: model.token_logprobs(tokens, remat=remat), model)[1]

        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            found = jax.tree.leaves(jax.eval_shape(backward, llama))
        return [x.shape[-1] for x in found if x.size >= 1024 * 8]

    assert set(kept(True)) == {32}
    # The gate and the values are kept, and their activation is not.
    assert 128 in (widths := kept(False)) and not {64, tiny.VOCAB} & set(widths)


def test_bad_arguments_are_named(llama):
    for changes, message in [
        ({"temperature": 0}, "temperature must be positive"),
        ({"lengths": [20, 17]}, "token 99 is outside the vocabulary of 48"),
        ({"lengths": [20]}, r"lengths must have shape \[2\]"),
        ({"segment_ids": TOKENS[:1]}, r"segment_ids must have shape \[2, 20\]"),
        ({"max_segments": 2}, "max_segments must be at least 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            llama.token_logprobs(TOKENS, **ROWS | changes)
    assert llama.token_logprobs(TOKENS[:0]).shape == (0, 19)
    assert llama.hidden_states(TOKENS[:, :0]).shape == (2, 0, 32)


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_the_leaves_are_the_values_of_the_checkpoint(tmp_path, name):
    def values(arrays):
        return np.sort(np.concatenate([np.ravel(np.asarray(x)) for x in arrays]))

    model = jaxops.load(tiny.write(tmp_path, name))
    assert_same_bits(values(jax.tree.leaves(model)), values(tiny.tensors(name).values()))


def test_dtype_is_that_of_every_float_leaf(tmp_path):
    narrow = {key: x.astype(jnp.bfloat16) for key, x in tiny.tensors("hybrid").items()}
    folder = tiny.write(tmp_path / "narrow", "hybrid", weights=narrow)
    wide = {key: x.astype(np.float32) for key, x in narrow.items()}
    expected = jaxops.load(tiny.write(tmp_path, "hybrid", weights=wide))
    jax.tree.map(assert_same_bits, jaxops.load(folder, dtype=jnp.float32), expected)
    packed = jaxops.load(tmp_path, dtype="bfloat16", quantize="q8_0")
    assert {x.dtype.name for x in jax.tree.leaves(packed)} == {"bfloat16", "uint8"}
    with pytest.raises(ValueError, match="dtype must be float32, bfloat16 or float16"):
        jaxops.load(folder, dtype=jnp.int8)


def test_a_state_that_would_grow_is_refused(tmp_path):
    weights = {"blk.0.ssm_a": np.full((4, 1), 2, np.float32)}
    with pytest.raises(ValueError, match=r"blk\.0\.ssm_a cannot hold 2"):
        jaxops.load(samples.write(tmp_path / "model.gguf", "mamba2", weights=weights))
