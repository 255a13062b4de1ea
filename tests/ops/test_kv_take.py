import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import KVCache
from tests.ops.attention_oracle import cache_of, inputs
from tests.support import assert_close, compiled

pytestmark = pytest.mark.usefixtures("quick_compiles")
take = jax.jit(KVCache.take)


def filled(dtype):
    """Its last tile is a partial one. Row 3 has overflowed, and row 1 leaves a channel unused."""
    _, key, value = inputs(4, 1, 38)
    key[1, ..., 0] = 0
    return cache_of(key, value, dtype, [37, 5, 0, 38], capacity=37)


@jax.jit
def contents(cache):
    return *cache.read(), cache.lengths, cache.overflowed


def assert_holds(actual, cache, rows):
    for now, before in zip(contents(actual), contents(cache), strict=True):
        np.testing.assert_array_equal(now, np.asarray(before)[rows])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int8])
def test_rows_are_picked_with_all_their_state(dtype):
    cache = filled(dtype)
    for rows in [1, 2, 3, 0], [3, 3, 1, 0], [0, 1, 1, 3], [0, 1, 2, 3], [3, 1, 1, 0, 2]:
        assert_holds(cache.take(rows), cache, rows)


def test_a_row_that_does_not_exist_gives_nan_or_raises():
    cache, query = filled(jnp.bfloat16), inputs(4, 1, 1)[0]
    taken = take(cache, np.int32([-1, 4, 2**31 - 1, 1]))
    np.testing.assert_array_equal(taken.lengths, [0, 0, 0, 5])
    out = jax.jit(jaxops.attention)(query, taken)
    assert np.isnan(out[:3]).all() and np.isfinite(out[3]).all()
    with pytest.raises(ValueError, match="take: a cache of 4 rows has no row -1"):
        cache.take([0, -1])
    with pytest.raises(ValueError, match=r"take: rows must have shape \[B'\], got \[\]"):
        cache.take(0)


@pytest.mark.parametrize(("dtype", "mapped"), [(jnp.int8, False), (jnp.bfloat16, True)])
def test_a_donated_cache_is_not_copied(dtype, mapped):
    def create(rows):
        return KVCache.create(4, 2**15, 2, 64, dtype=dtype), rows

    wrap, rows = (jax.vmap, [[0] * 4] * 3) if mapped else (lambda f: f, [0] * 4)
    arguments = jax.eval_shape(wrap(create), np.int32(rows))
    program = compiled(wrap(KVCache.take), *arguments, donate_argnums=0)
    assert not re.search(r"32768(,64)?\]\S* (copy|select|gather)\(", program.as_text())
    assert program.memory_analysis().temp_size_in_bytes < 2**20


def test_under_vmap_each_cache_takes_its_own_rows():
    cache, rows = filled(jnp.bfloat16), np.int32([[0, 1, 1, 3], [3, 0, 1, 2]])
    both = jax.vmap(cache.take)(rows)
    for i in range(2):
        assert_holds(jax.tree.map(lambda x, i=i: np.asarray(x)[i], both), cache, rows[i])


def test_gradients_reach_the_rows_that_were_taken():
    query, key, value = inputs(3, 1, 20)
    rows = np.int32([2, 2, 0])

    def by_take(key, value):
        return jaxops.attention(query, cache_of(key, value, jnp.float32).take(rows)).sum()

    def by_index(key, value):
        return jax.nn.dot_product_attention(query, key[rows], value[rows]).sum()

    actual, expected = (jax.jit(jax.grad(f, (0, 1)))(key, value) for f in (by_take, by_index))
    jax.tree.map(assert_close, actual, expected)


@pytest.mark.parametrize("count", ["b", "c"])
def test_it_exports_with_symbolic_sizes(count):
    b, c, s = jax.export.symbolic_shape("b, c, s")
    cache, rows = filled(jnp.bfloat16), np.int32([3, 0, 1, 1])
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct((b, 2, s, 16)[: x.ndim], x.dtype), cache)
    rows_type = jax.ShapeDtypeStruct((b if count == "b" else c,), np.int32)
    assert_holds(jax.export.export(take)(types, rows_type).call(cache, rows), cache, rows)
