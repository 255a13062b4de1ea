"""Sliding windows hold only their window, and beams take rows."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.devices.support import make_mesh
from tests.models import tiny
from tests.support import assert_close, compiled

pytestmark = pytest.mark.usefixtures("quick_compiles")

TOKENS = np.random.default_rng(0).integers(tiny.VOCAB, size=(2, 230), dtype=np.int32)


def size(cache):
    return sum(x.nbytes for x in jax.tree.leaves(cache))


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return jaxops.load(tiny.write(tmp_path_factory.mktemp("windowed"), "mistral"))


@pytest.mark.parametrize(("window", "held"), [(5, 36), (512, 639), (4096, 4351)])
def test_a_window_bounds_the_memory(tmp_path, window, held):
    model = jaxops.load(tiny.write(tmp_path, "mistral", sliding_window=window))
    cache = jax.eval_shape(lambda: model.init_cache(1, 10**6))
    assert sum(x.size for x in jax.tree.leaves(cache.states)) == held * 2 * 2 * 2 * 8


def test_a_ring_gives_what_a_whole_cache_does(windowed, implementation):
    def alone(row, end):
        """Two layers with a window of 5 see the last 9 tokens, wherever those are."""
        return windowed(TOKENS[row : row + 1, end - 9 : end], small)[0][0, -1]

    small = windowed.init_cache(1, 9, dtype=jnp.float32)
    cache, held = windowed.init_cache(2, 230, dtype=jnp.float32), np.zeros(2, int)
    for width, lengths in (100, [100, 70]), (1, [1, 0]), (1, [1, 1]), (100, [9, 100]):
        tokens = np.take_along_axis(TOKENS, held[:, None] + np.arange(width), axis=1)
        logits, cache = windowed(tokens, cache, lengths=lengths)
        for row, length in enumerate(lengths):
            for place in range(9 * (held[row] == 0), length, 7):
                assert_close(logits[row, place], alone(row, held[row] + place + 1), 1e-4)
        held += lengths
    with pytest.raises(ValueError, match="overflowed its capacity of 230"):
        windowed(TOKENS[:, :100], cache, lengths=[0, 60])


def test_a_ring_for_another_window_is_refused(windowed, tmp_path):
    with pytest.raises(ValueError, match="a window of None, got 2 and 5"):
        jaxops.load(tiny.write(tmp_path, "llama"))([[1]], windowed.init_cache(1, 100))


@pytest.mark.parametrize("axes", [{}, {"data": 2, "model": 2}])
def test_beams_go_on_from_the_rows_that_they_take(tmp_path, axes):
    model = jaxops.load(tiny.write(tmp_path, "hybrid"), mesh=make_mesh(**axes) if axes else None)
    _, cache = model(TOKENS[:, :70], model.init_cache(2, 200), lengths=[70, 3])
    expected = np.asarray(model([[1], [1]], cache)[0])
    for rows in [1, 0], [0, 0], [1, 0, 0, 1]:
        logits, _ = model([[1]] * len(rows), cache.take(rows))
        assert_close(logits, expected[rows])
    if not axes:  # Every leaf starts with the rows.
        assert_close(model([[1], [1]], jax.tree.map(lambda x: x[::-1], cache))[0], expected[::-1])
        split = jaxops.load(tmp_path, mesh=make_mesh(model=2))
        with pytest.raises(ValueError, match=r"divisible|shape"):
            split([[1], [1]], cache)
    with pytest.raises(ValueError, match="a cache of 2 rows has no row -1"):
        cache.take([0, -1])
    lost = jax.jit(lambda cache, rows: cache.take(rows))(cache, np.int32([2, 1]))
    np.testing.assert_array_equal(lost.overflowed, [True, False])


def test_taking_rows_copies_no_whole_cache(tmp_path):
    cache = jaxops.load(tiny.write(tmp_path, "llama")).init_cache(2, 4096)
    program = compiled(lambda c, rows: c.take(rows), cache, np.int32([1, 1]), donate_argnums=0)
    assert program.memory_analysis().temp_size_in_bytes < size(cache) // 16


@pytest.mark.parametrize("name", ["ministral", "hybrid-experts"])
def test_a_step_exports_with_symbolic_sizes(tmp_path, name):
    model = jaxops.load(tiny.write(tmp_path, name))
    leaves, structure = jax.tree.flatten(model)
    batch, length = jax.export.symbolic_shape("batch, length")

    def step(leaves, tokens, cache):
        return structure.unflatten(leaves)(tokens, cache)

    tokens = jax.ShapeDtypeStruct((batch, length), jnp.int32)
    with jaxops.options(implementation="xla"):
        cache = jax.eval_shape(lambda: model.init_cache(batch, 100, dtype=jnp.float32))
        stored = jax.export.export(jax.jit(step))(leaves, tokens, cache).serialize()
        assert jax.eval_shape(step, leaves, tokens, None)[0].shape == (batch, length, tiny.VOCAB)
    empty = model.init_cache(2, 100, dtype=jnp.float32)
    logits, _ = jax.export.deserialize(stored).call(leaves, np.int32([tiny.TOKENS] * 2), empty)
    assert_close(logits[1], tiny.logits(name), 1e-4)


def test_a_batch_may_be_empty_and_a_model_may_be_copied(tmp_path):
    model = jaxops.load(tiny.write(tmp_path, "hybrid"))
    assert jax.tree.structure(copy.deepcopy(model)) == jax.tree.structure(model)
    logits, cache = jax.eval_shape(
        model.__call__, np.zeros((0, 3), np.int32), model.init_cache(0, 8)
    )
    assert (logits.shape, cache.lengths.shape) == ((0, 3, tiny.VOCAB), (0,))
