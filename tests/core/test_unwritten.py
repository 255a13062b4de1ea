import sys

import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core.unwritten import unwritten
from tests.core.test_processes import run


def test_plain_jax_gives_zeros():
    with jaxops.options(implementation="xla"):
        np.testing.assert_array_equal(
            unwritten((3, 5), jnp.int8), np.zeros((3, 5), "b"), strict=True
        )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_only_what_is_written_becomes_resident():
    code = """
        import mmap, pathlib
        from jaxops._core.unwritten import unwritten
        jax.config.update("jax_num_cpu_devices", 2)
        mesh, spec = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P(None, "x")

        def megabytes():
            pages = pathlib.Path("/proc/self/statm").read_text().split()[1]
            return int(pages) * mmap.PAGESIZE >> 20

        def three():
            return [unwritten((256, 2**20), np.uint8) for _ in range(3)]

        @jax.jit(donate_argnums=0)
        def write(arrays):
            return [x.at[5].set(i) for i, x in enumerate(arrays)]

        unwritten((1,), np.uint8)
        sharded = jax.shard_map(three, mesh=mesh, in_specs=(), out_specs=spec)
        for make in three, jax.jit(three), jax.jit(sharded):
            before = megabytes()
            arrays = jax.block_until_ready(write(make()))
            rows = [np.asarray(x.addressable_data(0))[5] for x in arrays]
            print(megabytes() - before < 200, *(np.unique(row) for row in rows))
            del arrays, rows
    """
    assert run(code, JAXOPS_IMPLEMENTATION="native") == ["True [0] [1] [2]"] * 3
