"""`top_k` along a sharded axis."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests.devices.support import collectives, make_mesh
from tests.support import assert_same_bits, compiled, kernels_in, normal, strictly

pytestmark = pytest.mark.usefixtures("quick_compiles")

kinds = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=lambda x: x.name)


def placed(x, kind, *spec):
    return jax.device_put(x, NamedSharding(make_mesh(kind, a=2, b=2), P(*spec)))


@kinds
@pytest.mark.parametrize("k", [1, 4])
@pytest.mark.parametrize("implementation", ["xla", "native"], indirect=True)
def test_only_candidates_are_gathered(implementation, kind, k):
    x = normal(0, 2, 8192)
    x[:, 8191] = 9
    sharded = placed(x, kind, None, ("b", "a"))
    program = compiled(functools.partial(jaxops.top_k, k=k), sharded)
    values, indices = program(sharded)
    np.testing.assert_array_equal(indices, np.argsort(-x)[:, :k])
    assert_same_bits(values, -np.sort(-x)[:, :k])
    assert kernels_in(program) == ["top_k"] * (2 if implementation == "native" else 0)
    assert 0 < max(np.prod(shape) for _, shape in collectives(program)) <= 2 * 4 * k


@kinds
@pytest.mark.parametrize(
    ("k", "largest", "sorted"), [(9, True, True), (9, False, False), (40, True, True)]
)
def test_ties_nans_and_lengths_match_one_device(kind, k, largest, sorted):
    choices = np.float32([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1])
    x = np.random.default_rng(0).choice(choices, (64, 8))
    x[:, 2] = -np.nan
    lengths = np.int32([64, -(2**31), 5, 32, 35, 50, 2**31 - 1, 9])
    select = functools.partial(jaxops.top_k, k=k, axis=0, largest=largest, lengths=lengths)
    actual = jax.device_get(select(placed(x, kind, "a", "b"), sorted=sorted))
    expected = jax.device_get(select(x, implementation="xla"))
    if not sorted:
        actual, expected = (
            [np.take_along_axis(y, np.argsort(pair[1], 0), 0) for y in pair]
            for pair in (actual, expected)
        )
    jax.tree.map(assert_same_bits, actual, expected)


@kinds
def test_vmap_and_grad(kind):
    def both(row, length):
        gradient = jax.grad(lambda row: (jaxops.top_k(row, 3)[0] ** 2).sum())(row)
        return gradient, jaxops.top_k(row, 3, lengths=length)[1]

    x, lengths = normal(0, 4, 64), np.int32([64, 3, 40, 33])
    sharded = placed(x, kind, "a", "b")
    with jax.set_mesh(sharded.sharding.mesh), strictly():
        gradient, indices = jax.jit(jax.vmap(both))(sharded, placed(lengths, kind, "a"))
    assert_same_bits(gradient, np.where(x >= np.sort(x)[:, [-3]], 2 * x, 0))
    np.testing.assert_array_equal(indices, [np.argsort(-x[i, : lengths[i]])[:3] for i in range(4)])
