import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.files import samples
from tests.models import tiny
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")

LENGTH = len(tiny.TOKENS)
every_model = pytest.mark.parametrize("name", tiny.CONFIGS)


@pytest.fixture
def model(name, tmp_path):
    return jaxops.load(tiny.write(tmp_path, name))


def empty(model, batch=2):
    return model.init_cache(batch, 2 * LENGTH, dtype=jnp.float32)


def rows(*starts):
    """TOKENS from each start, padded with a token that would show if it were read."""
    return np.stack([np.pad(tiny.TOKENS[i:], (0, i), constant_values=5) for i in starts])


@jax.jit
def call(model, tokens, cache, lengths):
    return model(tokens, cache, lengths=lengths)


@every_model
def test_one_pass_matches_transformers(model, name):
    logits, _ = model(rows(0, 0), empty(model), lengths=[LENGTH, LENGTH])
    assert logits.dtype == jnp.float32
    assert_close(logits[1], tiny.logits(name), 1e-4)


@every_model
def test_token_by_token_matches_transformers(model, name):
    cache, steps = empty(model, 1), []
    for token in tiny.TOKENS:
        logits, cache = model([[token]], cache)
        steps.append(np.asarray(logits)[0, 0])
    assert_close(np.stack(steps), tiny.logits(name), 1e-4)


@every_model
def test_padding_leaves_no_trace(model, name):
    cache, position, parts = empty(model), np.array([0, 0]), [[], []]
    for lengths in ([11, 2], [0, 9], [8, 8]):
        logits, cache = model(rows(*position), cache, lengths=lengths)
        for part, row, length in zip(parts, np.asarray(logits), lengths, strict=True):
            part.extend(row[:length])
        position += lengths
    np.testing.assert_array_equal(cache.lengths, [LENGTH, LENGTH])
    assert_close(np.array(parts), np.stack([tiny.logits(name)] * 2), 1e-4)


@pytest.mark.parametrize("name", ["hybrid-experts"])
def test_plain_jax_matches_transformers(model, name):
    with jaxops.options(implementation="xla"):
        logits, _ = model(tiny.TOKENS[None], empty(model, 1))
    assert_close(logits[0], tiny.logits(name), 1e-4)


@pytest.mark.parametrize("name", ["llama"])
class TestInterface:
    def test_last_only_reads_each_row_at_its_own_end(self, model, name):
        logits, _ = model(rows(0, 0), empty(model), lengths=[3, 99], last_only=True)
        assert_close(logits[:, 0], tiny.logits(name)[[2, -1]], 1e-4)

    def test_vmap_and_the_default_cache(self, model, name):
        def logits(model, tokens):
            return model(tokens[None])[0][0]

        mapped = jax.jit(jax.vmap(logits, (None, 0)))(model, rows(3, 0))
        assert_close(mapped[1], tiny.logits(name), 5e-3)  # Keys and values are float16.

    def test_the_gradient_predicts_a_small_change(self, model):
        def loss(model):
            return -jax.nn.log_softmax(model(rows(0), empty(model, 1))[0])[0, :, 3].mean()

        gradient = jax.tree.map(np.asarray, jax.jit(jax.grad(loss))(model))
        squares = [np.sum(x * x) for x in jax.tree.leaves(gradient)]
        assert min(squares) > 0

        def moved(step):
            return jax.tree.map(lambda w, g: np.asarray(w) + step * g, model, gradient)

        step = 1e-2 / sum(squares)
        assert float(loss(moved(step)) - loss(moved(-step))) == pytest.approx(2e-2, rel=1e-2)

    def test_the_gradient_of_a_small_loss_is_not_lost_in_the_cache(self, model):
        def gradient(cache):
            def loss(model):
                logits = model(rows(0), cache)[0]
                return 2.0**-30 * logits.sum(), logits

            return jax.jit(jax.grad(loss, has_aux=True))(model)

        found, logits = gradient(None)
        jax.tree.map(assert_close, found, gradient(empty(model, 1))[0])
        np.testing.assert_array_equal(logits, model(rows(0))[0])
        for dtype in jnp.float16, jnp.int8:
            with pytest.raises(ValueError, match="would lose the derivatives"):
                gradient(model.init_cache(1, LENGTH, dtype=dtype))

    def test_a_full_cache_gives_nan_or_says_so(self, model):
        _, cache = model(rows(0, 0), model.init_cache(2, LENGTH), lengths=[LENGTH, 1])
        logits, after = call(model, rows(0, 0), cache, [1, 1])
        np.testing.assert_array_equal(after.overflowed, [True, False])
        np.testing.assert_array_equal(np.isnan(logits[:, 0]).mean(-1), [1, 0])
        with pytest.raises(ValueError, match=f"overflowed its capacity of {LENGTH} tokens"):
            model([[1]], model(rows(0))[1])

    @pytest.mark.parametrize("stray", [tiny.VOCAB, -1])
    def test_a_token_outside_the_vocabulary_gives_nan_or_is_named(self, model, name, stray):
        tokens = rows(0, 0)
        tokens[:, -1] = stray
        lengths = [LENGTH, LENGTH - 1]  # Padding may be anything.
        logits, _ = call(model, tokens, empty(model), lengths)
        assert np.isnan(logits[0, -1]).all()
        assert_close(logits[1, :-1], tiny.logits(name)[:-1], 1e-4)
        with pytest.raises(ValueError, match=f"token {stray} is outside the vocabulary of 48"):
            model(tokens, empty(model), lengths=lengths)
        assert np.isfinite(model(tokens, empty(model), lengths=[LENGTH - 1] * 2)[0]).all()

    def test_bad_arguments_are_named(self, model):
        with pytest.raises(ValueError, match=r"tokens must have shape \[batch, length\]"):
            model([1, 2])
        with pytest.raises(TypeError, match="tokens must hold integers"):
            model([[1.0]])
        with pytest.raises(ValueError, match=r"a batch of \[1\]"):
            model([[1]], empty(model))
        with pytest.raises(ValueError, match=r"lengths must have shape \[2\]"):
            model(rows(0, 0), empty(model), lengths=[1])


def test_the_cache_of_another_model_is_refused(tmp_path):
    model = jaxops.load(tiny.write(tmp_path / "own", "llama"))
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}  # The same widths in all.
    other = jaxops.load(tiny.write(tmp_path / "other", "llama", **heads))
    with pytest.raises(
        ValueError, match="cache must have 2 KV heads and a window of None, got 1 and None"
    ):
        model(tiny.TOKENS[None], other.init_cache(1, 32))


@pytest.mark.parametrize("name", ["hybrid-experts"])
@pytest.mark.parametrize("implementation", ["xla", "native"])
def test_strict_modes_change_nothing(model, implementation):
    def loss(model):
        return model(rows(0, 0), lengths=[3, 4], last_only=True)[0].sum()

    with (
        jaxops.options(implementation=implementation),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        assert jax.eval_shape(jax.grad(loss), model).weights.norm.shape == (32,)
        assert jax.eval_shape(call, model, rows(0), model.init_cache(1, 32, dtype="int8"), [3])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU has a second layout")
def test_leaves_cannot_be_restored_into_another_layout(tmp_path):
    folder = samples.wide(tmp_path, "llama")
    for_kernels = jaxops.load(folder, quantize="q8_0")
    with jaxops.options(implementation="xla"):
        plain = jaxops.load(folder, quantize="q8_0")
    for stored, into in (for_kernels, plain), (plain, for_kernels):
        pairs = zip(jax.tree.leaves(stored), jax.tree.leaves(into), strict=True)
        assert all(x.shape != y.shape or np.array_equal(x, y) for x, y in pairs)
        with pytest.raises(ValueError, match=r"shape|layout"):  # If the library checks nothing.
            jax.tree.unflatten(jax.tree.structure(into), jax.tree.leaves(stored))([[1]])
