"""A model's decoding step, as XLA compiles it for an H100."""

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests.h100.compiler import compiled
from tests.models import tiny

KERNELS = {"embed", "linear", "paged_kv_cache_write", "paged_attention"}
MAMBA_KERNELS = {"causal_conv1d_update", "selective_state_update"}


@pytest.mark.parametrize("quantize", [None, "q8_0"])
@pytest.mark.parametrize(
    ("name", "kernels"), [("llama", KERNELS), ("hybrid", KERNELS | MAMBA_KERNELS)]
)
def test_a_step_is_one_graph_that_copies_no_state(
    implementation, name, kernels, quantize, tmp_path
):
    with jaxops.options(implementation="xla"):
        model = jaxops.load(tiny.write(tmp_path, name), quantize=quantize)
    cache = jax.eval_shape(lambda: model.init_cache(3, 2048))
    tokens = jax.ShapeDtypeStruct((3, 1), jnp.int32)
    program = compiled(type(model).__call__, model, tokens, cache, donate_argnums=2)

    assert set(program.kernels) == (kernels if implementation == "native" else set())
    assert program.outside_graphs == []
    states = jax.tree.leaves(cache)
    assert program.aliased_bytes == sum(x.size * x.dtype.itemsize for x in states)
    # Plain JAX shifts a convolution's few past tokens, [B, W - 1, C], through a copy.
    kept = [x for x in states if x.ndim > (1 if implementation == "native" else 3)]
    assert kept and [copy for x in kept for copy in program.copies(x)] == []
