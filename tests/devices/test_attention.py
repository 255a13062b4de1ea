"""Both attention ops on heads that are sharded, from a cache's creation to the result."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests.devices.support import collectives, make_mesh
from tests.ops.attention_oracle import INT8_TOLERANCE, inputs
from tests.support import assert_close, compiled, normal


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize(
    ("kind", "kv_heads"), [(AxisType.Explicit, 1), (AxisType.Explicit, 2), (AxisType.Auto, 2)]
)
def test_int8_caches_stay_on_their_devices(kind, kv_heads):
    def attend(query, key, value, sinks, sharding=None):
        settings = {"dtype": jnp.int8, "sharding": sharding}
        cache = jaxops.KVCache.create(1, 8, kv_heads, 16, **settings).append(key, value)
        pool = jaxops.PagedKVCache.create(4, 4, kv_heads, 16, **settings)
        pool = pool.write(key[0], value[0], [[2, 0]], [6], [0, 6]).copy_pages([0], [3])
        paged = jaxops.paged_attention(query[0], pool, [[2, 3]], [6], [0, 6], sinks=sinks)
        return paged, jaxops.attention(query, cache, is_causal=True, sinks=sinks)[0]

    mesh, of_keys = make_mesh(kind, heads=2), "heads" if kv_heads > 1 else None
    arrays = *inputs(1, 6, 6, kv_heads=kv_heads), normal(3, 4)
    specs = P(None, None, "heads"), *[P(None, None, of_keys)] * 2, P("heads")
    sharded = jax.device_put(arrays, tuple(NamedSharding(mesh, spec) for spec in specs))
    program = compiled(lambda *x: attend(*x, NamedSharding(mesh, P(None, of_keys))), *sharded)
    assert not collectives(program)
    for out in program(*sharded):
        assert out.addressable_data(0).shape == (6, 2, 16)
        assert_close(out, jax.jit(attend)(*arrays)[1], INT8_TOLERANCE)


@pytest.mark.usefixtures("quick_compiles")
def test_flax_attention_averages_each_devices_own_values():
    query, key, value = inputs(1, 6, 6, kv_heads=2)
    heads = NamedSharding(make_mesh(AxisType.Explicit, heads=2), P(None, None, "heads"))
    sharded = jax.device_put((query, key, value), heads)
    program = compiled(lambda *x: jaxops.flax_attention(*x, mask=jnp.zeros((6, 6))), *sharded)
    assert "all-gather" not in program.as_text()
    mean = value.mean(axis=1, keepdims=True).repeat(2, axis=2).repeat(6, axis=1)
    assert_close(program(*sharded), mean)
