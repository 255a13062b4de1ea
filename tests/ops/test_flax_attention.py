import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxops
from jaxops import flax_attention
from tests.support import assert_close, compiled, kernels_in, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")


def arrays(batch, queries, keys, kv_heads):
    shapes = (queries, 4, 16), (keys, kv_heads, 16), (keys, kv_heads, 16)
    return [normal(seed, *batch, *shape) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "mask_shape"),
    [((), 5, 7, (5, 7)), ((2, 3), 7, 5, (2, 1, 1, 7, 5)), ((2,), 5, 7, None)],
)
def test_values_agree_with_flax(implementation, batch, queries, keys, mask_shape):
    mask = None if mask_shape is None else np.float32(normal(4, *mask_shape) > 0) * 3
    given = (*arrays(batch, queries, keys, kv_heads=2), normal(3, 4, 1, keys), mask)
    # A rate of dropout takes Flax to its own code, which broadcasts.
    settings = {"is_causal": True, "dropout_rate": 0.5, "deterministic": True}
    program = compiled(functools.partial(flax_attention, **settings), *given)
    assert kernels_in(program) == ["attention"] * (implementation == "native")
    expected = jax.jit(functools.partial(nnx.dot_product_attention, **settings))(*given)
    assert_close(program(*given), expected)


def test_linen_gets_the_same_gradients_even_on_padding():
    x, real = normal(0, 2, 6, 32), np.arange(6) < np.array([[6], [4]])
    mask = linen.make_attention_mask(real, real)
    theirs = linen.MultiHeadAttention(4)
    weights = jax.jit(theirs.init)(jax.random.key(0), x)

    def gradients(layer):
        def loss(weights, x):
            return (layer.apply(weights, x, mask=mask) ** 2).sum()

        found = jax.jit(jax.grad(loss, (0, 1)))(weights, x)
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(found)])

    assert_close(gradients(theirs.clone(attention_fn=flax_attention)), gradients(theirs))


def test_nnx_decodes_in_its_dtype(kernel):
    x = normal(0, 2, 3, 32)

    def decoded(attention_fn):
        layer = nnx.MultiHeadAttention(
            4, 32, dtype=jnp.bfloat16, attention_fn=attention_fn, decode=True, rngs=nnx.Rngs(0)
        )
        layer.init_cache((2, 8, 32), jnp.bfloat16)
        step = nnx.jit(lambda layer, x: layer(x))
        return np.concatenate([step(layer, x[:, i : i + 1]) for i in range(3)], axis=1)

    assert_close(decoded(flax_attention), decoded(nnx.dot_product_attention), 2e-2)


@pytest.mark.parametrize(("dtype", "expected"), [(None, jnp.float32), (jnp.float16, jnp.float16)])
def test_the_result_has_the_common_dtype_or_the_one_given(dtype, expected):
    query, key, value = arrays((), 1, 2, 4)
    call = functools.partial(flax_attention, dtype=dtype)
    assert jax.eval_shape(call, query.astype(jnp.bfloat16), key, value).dtype == expected


@pytest.mark.parametrize(
    ("fields", "keywords", "name"),
    [
        ({"dropout_rate": 0.1}, {"deterministic": False}, "dropout_rate"),
        ({}, {"sow_weights": True}, "sow_weights"),
        ({"qk_attn_weights_einsum_cls": lambda: jnp.einsum}, {}, "qk_attn_weights_einsum"),
        ({"attn_weights_value_einsum_cls": lambda: jnp.einsum}, {}, "attn_weights_value_einsum"),
    ],
)
def test_settings_that_need_the_weights_are_refused(fields, keywords, name):
    layer = linen.MultiHeadAttention(2, attention_fn=jaxops.flax_attention, **fields)
    with pytest.raises(ValueError, match=f"flax_attention: .* cannot take {name}"):
        jax.eval_shape(lambda: layer.init(jax.random.key(0), normal(0, 3, 8), **keywords))


def test_bad_shapes_are_named():
    query, key, value = arrays((2,), 3, 3, 4)
    with pytest.raises(ValueError, match=r"the same batch axes, got \[2, 3, 4, 16\], \[3, 4, 16\]"):
        flax_attention(query, key[0], value)
    with pytest.raises(ValueError, match=r"mask must broadcast to \[2, N, T, S\], got \[3, 1, 3"):
        flax_attention(query, key, value, mask=np.ones((3, 1, 3, 3)))
