"""Values that are hard on the 16-bit parts from which tensor cores make their products."""

import jax
import numpy as np
import pytest

import jaxops
from tests.ops.attention_oracle import cache_of, inputs, oracle
from tests.ops.mamba import oracle as mamba_oracle
from tests.support import assert_close, normal

SIXTEEN_BITS = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


@SIXTEEN_BITS
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_an_infinite_key_is_dropped_or_capped(kernel, dtype, softcap):
    query, key, value = inputs(1, 3, 40)
    key, value = key.astype(dtype), value.astype(dtype)
    query[..., 5], key[:, 7, :, 5] = np.abs(query[..., 5]), -np.inf
    expected, _ = oracle(query, key, value, softcap=softcap)
    assert np.isfinite(expected).all()
    assert_close(jaxops.attention(query, key, value, softcap=softcap), expected)


@pytest.mark.parametrize("hiding", ["mask", "bias", "is_causal"])
def test_a_huge_value_in_an_int8_cache_costs_nothing_where_it_has_no_weight(kernel, hiding):
    query, key, value = inputs(1, 2, 300)
    seen = np.arange(300) < np.array([[299], [300]])  # The last key, by the last query alone.
    settings = {hiding: {"mask": seen, "bias": np.float32(-1e4) * ~seen, "is_causal": True}[hiding]}
    usual = jaxops.attention(query, cache_of(key, value, "int8"), **settings)
    value[:, -1] *= 1e12
    cache = cache_of(key, value, "int8")
    actual = jaxops.attention(query, cache, **settings)
    assert_close(actual[:, 0], usual[:, 0])
    assert_close(
        actual[:, 1], jaxops.attention(query, cache, **settings, implementation="xla")[:, 1]
    )


@SIXTEEN_BITS
def test_a_scan_of_sixteen_bit_inputs_keeps_a_float32_state(kernel, dtype):
    arrays = mamba_oracle.ssm_inputs((1, 40), size=16, state_size=16, dtype=dtype)
    arrays |= {"state": normal(9, 1, 4, 16, 16)}
    _, state = jax.jit(lambda x: jaxops.mamba_chunk_scan(**x, dt_softplus=True))(arrays)
    _, expected, _ = mamba_oracle.ssm(**arrays, dt_softplus=True)
    assert_close(state, expected, 5e-7)
