"""A cache that is sharded by rows and heads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxops import KVCache
from tests.devices.support import collectives, make_mesh
from tests.ops.attention_oracle import inputs
from tests.support import assert_close, compiled

pytestmark = pytest.mark.usefixtures("quick_compiles")
KINDS = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=lambda k: k.name)


def assert_sharded(cache, mesh, spec):
    for x in jax.tree.leaves(cache):
        assert x.sharding.is_equivalent_to(NamedSharding(mesh, P(*spec[: x.ndim])), x.ndim)


@KINDS
def test_each_device_makes_only_its_shard(kind):
    mesh, spec = make_mesh(kind, rows=2, heads=2), P("rows", "heads")

    def create(sharding):
        return KVCache.create(2, 4096, 2, 16, dtype=jnp.int8, sharding=sharding)

    assert_sharded(create(NamedSharding(mesh, spec)), mesh, spec)
    with jax.set_mesh(mesh):
        assert_sharded(create(spec), mesh, spec)
        program = compiled(lambda: create(spec))
        assert_sharded(program(), mesh, spec)
    memory = program.memory_analysis()
    assert memory.output_size_in_bytes + memory.temp_size_in_bytes < 4096 * 41


@KINDS
@pytest.mark.parametrize("spec", [P(None, "heads"), P("rows", "heads")], ids=["heads", "both"])
def test_no_method_gathers_the_cache(kind, spec):
    mesh = make_mesh(kind, rows=2, heads=2)
    _, key, value = inputs(4, 1, 20)
    lengths, rows = np.int32([20, 3, 17, 9]), np.int32([2, 0, 3, 3])

    def use(key, value, sharding=None):
        cache = KVCache.create(4, 50, 2, 16, dtype=jnp.int8, sharding=sharding)
        cache = cache.append(key, value, lengths).take(rows).truncate(18)
        return cache, cache.read()

    tokens = jax.device_put((key, value), NamedSharding(mesh, P(spec[0], None, spec[1])))
    program = compiled(lambda *tokens: use(*tokens, NamedSharding(mesh, spec)), *tokens)
    # Rows that change devices go a tile at a time.
    assert not [shape for _, shape in collectives(program) if spec[0] is None or 50 in shape]
    cache, held = program(*tokens)
    assert_sharded(cache, mesh, spec)
    jax.tree.map(assert_close, held, jax.jit(use)(key, value)[1])
    assert cache.take([3, 0, 0]).lengths.tolist() == [9, 17, 17]
    with jax.set_mesh(mesh):
        taken = cache.take(jax.device_put(rows, P("rows")))
    assert taken.lengths.tolist() == [9, 17, 9, 9]


@pytest.mark.parametrize(
    ("sharding", "error", "message"),
    [
        (P(None, "x"), ValueError, "kv_heads must be a multiple of the 2 devices of 'x', got 3"),
        (P(None, None, "x"), ValueError, r"sharding may only cut \[batch, kv_heads\]"),
        (P("y"), ValueError, "'y' is not among the mesh's"),
        ("x", TypeError, "sharding must be a NamedSharding or a PartitionSpec, got str"),
    ],
)
def test_a_bad_sharding_is_explained(sharding, error, message):
    with jax.set_mesh(make_mesh(x=2)), pytest.raises(error, match=f"KVCache.create: {message}"):
        KVCache.create(2, 8, 3, 16, sharding=sharding)


def test_a_partition_spec_needs_a_mesh():
    with pytest.raises(ValueError, match=r"a PartitionSpec needs jax\.set_mesh"):
        KVCache.create(2, 8, 2, 16, sharding=P("x"))
