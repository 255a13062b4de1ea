import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.weights import DENSE, random_blocks, weight_and_values
from tests.support import assert_same_bits

pytestmark = pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16")


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("kind", [*DENSE, "q8_0", "q6_k"])
def test_rows_are_exact(implementation, kind, dtype):
    table, values = weight_and_values(kind, 11, 256 if kind == "q6_k" else 96)
    ids = np.array([[0, 10, 3], [3, 7, 1]], np.uint8)
    assert_same_bits(jaxops.embed(table, ids, dtype=dtype), values[ids].astype("f").astype(dtype))


def test_ids_outside_the_table_give_zeros(implementation):
    table, values = weight_and_values("q4_0", 11, 96)
    ids = np.array([-1, 11, 2, 2**32 + 2, -(2**32) + 2])
    expected = values[2] * (ids == 2)[:, None]
    np.testing.assert_array_equal(jaxops.embed(table, ids), expected)
    with jax.enable_x64():
        np.testing.assert_array_equal(jax.jit(jaxops.embed)(table, ids), expected)


def test_each_row_has_its_global_scale(implementation):
    data = random_blocks("nvfp4", 3, 64).to_ggml()
    plain = jaxops.QuantizedArray.from_ggml(data, "nvfp4", (3, 64), global_scale=1)
    scaled = jaxops.QuantizedArray.from_ggml(data, "nvfp4", (3, 64), global_scale=[1, 2, 4])
    np.testing.assert_array_equal(jaxops.embed(scaled, 2), 4 * jaxops.embed(plain, 2))


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="embed: ids must hold integers, got float"):
        jaxops.embed(np.ones((3, 4), "f"), [0.5])
    with pytest.raises(TypeError, match=r"embed: dtype must be float32, .* got int32"):
        jaxops.embed(np.ones((3, 4), "f"), [0], dtype=jnp.int32)
