"""A `QuantizedArray` is indexed and joined as its values are, and lives in other libraries."""

import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

import jaxops
from jaxops import QuantizedArray
from tests.ops.weights import interleaved, on_int8_grid, random_blocks, weight_and_values
from tests.support import assert_close, f64

LAYOUTS = pytest.mark.parametrize("layout", [lambda q: q, interleaved], ids=["rows", "repacked"])
at = np.s_


def scaled(shape, depth, seed=0):
    """With a global scale for each index of its first `depth` axes."""
    scale = np.random.default_rng(seed).uniform(1, 2, shape[:depth])
    data = random_blocks("nvfp4", *shape, seed=seed).to_ggml()
    return QuantizedArray.from_ggml(data, "nvfp4", shape, global_scale=scale)


def values_of(q):
    """Through `from_ggml`, which checks the scale's shape, and one program for all shapes."""
    assert q.global_scale.shape == q.shape[: max(q.global_scale.ndim, q.ndim - 2)]
    rows = np.resize(q.to_ggml(), (256, 36))
    unscaled = QuantizedArray.from_ggml(rows, "nvfp4", (256, 64), global_scale=1)
    values = np.asarray(jaxops.dequantize(unscaled)).ravel()[: np.prod(q.shape)].reshape(q.shape)
    return (values.T * np.asarray(q.global_scale).T).T


@LAYOUTS
@pytest.mark.parametrize(
    ("shape", "depth", "indices"),
    [
        ((32, 64), 0, [5, at[16:], at[3:9], at[::-1, :], [31, 0], None, ..., at[:0]]),
        ((32, 64), 1, [-1, at[16:], np.arange(32) % 3 == 0]),
        ((3, 32, 64), 1, [2, at[1:, :16], at[:, 3], at[[2, 0], [1, 20]], at[..., 1:4, :]]),
        ((3, 32, 64), 2, [2, at[:, 16:]]),
    ],
)
def test_indexing_gives_those_values(layout, shape, depth, indices):
    q = scaled(shape, depth)
    for index in indices:
        np.testing.assert_array_equal(values_of(layout(q)[index]), values_of(q)[index], str(index))


def test_whole_groups_stay_repacked_and_an_index_may_be_traced():
    q = interleaved(scaled((3, 32, 64), 1))
    parts = [jax.jit(lambda q, i: q[i])(q, 1), q[:, 16:], QuantizedArray.concatenate([q, q])]
    assert all("repacked" in repr(part) for part in parts)
    np.testing.assert_array_equal(values_of(parts[0]), values_of(q)[1])
    assert (len(q), q.dtype, [x.shape for x in q]) == (3, jnp.float32, [(32, 64)] * 3)


@pytest.mark.parametrize(
    ("shape", "depths", "axis", "layouts"),
    [
        ((32, 64), (0, 0), 0, (interleaved, interleaved)),
        ((32, 64), (1, 0), -2, (interleaved, lambda q: q)),
        ((3, 32, 64), (1, 1), 1, (lambda q: q,) * 2),
        ((3, 32, 64), (1, 2), 0, (interleaved, interleaved)),
    ],
)
def test_concatenate_keeps_every_scale(shape, depths, axis, layouts):
    arrays = [scaled(shape, depth, seed) for seed, depth in enumerate(depths)]
    joined = QuantizedArray.concatenate([f(q) for f, q in zip(layouts, arrays, strict=True)], axis)
    np.testing.assert_array_equal(
        values_of(joined), np.concatenate([*map(values_of, arrays)], axis)
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q: q[:, :32], IndexError, "the last axis is packed"),
        (lambda q: q[..., None], IndexError, "the last axis is packed"),
        (lambda q: q[0][0], IndexError, "the last axis is packed"),
        (lambda q: q[0, :, :], IndexError, "too many indices"),
        (lambda q: q[-17], IndexError, r"index -17 is outside axis 0 of \[16, 64\]"),
        (np.asarray, TypeError, "jaxops.dequantize gives its values"),
        (lambda q: q.concatenate([q, scaled((16, 64), 0)]), ValueError, "got nvfp4 and q4_0"),
        (lambda q: q.concatenate([q, q], -1), ValueError, "not the last, got -1"),
        (lambda q: q.concatenate([q, q[0]]), ValueError, "may differ only on axis 0"),
        (lambda q: q.concatenate([q, np.ones(3)]), TypeError, "QuantizedArrays, .*'ndarray'"),
        (lambda q: q.concatenate([]), TypeError, "one or more"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(random_blocks("q4_0", 16, 64))


@LAYOUTS
def test_in_an_nnx_param(layout):
    class Layer(nnx.Module):
        def __init__(self, weight):
            self.weight = nnx.Param(weight)

        def __call__(self, x):
            return jaxops.linear(x, self.weight[...])

    (weight, values), x = weight_and_values("q4_0", 32, 64), on_int8_grid(0, 2, 64)
    layer = nnx.merge(*nnx.split(Layer(layout(weight))))
    assert_close(nnx.jit(Layer.__call__)(layer, x), f64(x) @ values.T)
    assert_close(jaxops.linear(x, layer.weight), f64(x) @ values.T)
    assert_close(jaxops.dequantize(layer.weight), values)


@LAYOUTS
def test_in_an_equinox_module(layout, tmp_path):
    class Layer(eqx.Module):
        weight: QuantizedArray
        bias: jax.Array

    def total(layer):
        return jaxops.linear(x, layer.weight, layer.bias).sum()

    (weight, values), x = weight_and_values("q4_0", 32, 64), on_int8_grid(0, 2, 64)
    eqx.tree_serialise_leaves(tmp_path / "layer.eqx", Layer(layout(weight), jnp.ones(32)))
    blank = Layer(layout(random_blocks("q4_0", 32, 64, seed=1)), jnp.zeros(32))
    layer = eqx.tree_deserialise_leaves(tmp_path / "layer.eqx", blank)
    value, gradient = eqx.filter_jit(eqx.filter_value_and_grad(total))(layer)
    assert_close(value, (f64(x) @ values.T + 1).sum())
    np.testing.assert_array_equal(gradient.bias, 2)


@LAYOUTS
def test_flax_restores_into_either_layout_but_not_another_format(layout):
    q, blank = scaled((32, 64), 1), scaled((32, 64), 1, seed=1)
    stored = serialization.to_bytes({"weight": layout(q)})
    for target in blank, interleaved(blank):
        restored = serialization.from_bytes({"weight": target}, stored)["weight"]
        assert jax.tree.structure(restored) == jax.tree.structure(target)
        np.testing.assert_array_equal(values_of(restored), values_of(q))
    with pytest.raises(ValueError, match=r"holds nvfp4 bytes \[32, 36\], but .*q4_0"):
        serialization.from_bytes({"weight": random_blocks("q4_0", 32, 64)}, stored)


@pytest.mark.parametrize("imports", ["jaxops", "flax.serialization, jaxops"])
def test_flax_may_be_imported_before_or_after(imports):
    code = f"""import sys, {imports}
assert ("flax" in sys.modules) == {"flax" in imports}
import flax.serialization, numpy
flax.serialization.to_bytes(jaxops.QuantizedArray(numpy.zeros(18, "u1"), None, "q4_0"))"""
    subprocess.run([sys.executable, "-c", code], check=True)
