"""The backward kernels of `linear` and `expert_linear`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.weights import DENSE, QUANTIZED, interleaved, weight_and_values
from tests.support import (
    assert_close,
    assert_same_bits,
    compiled,
    f64,
    kernels_in,
    needs_cpu_kernels,
    normal,
)

pytestmark = [
    needs_cpu_kernels,
    pytest.mark.usefixtures("kernel"),
    pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16"),
]


def pulled(op, x, cotangent, *weight):
    def pull(x, cotangent, *weight):
        return jax.vjp(lambda x: op(x, *weight), x)[1](cotangent)[0]

    program = jax.jit(pull).lower(x, cotangent, *weight).compile()
    assert kernels_in(program) == [f"{op.__name__}_backward"]
    return program(x, cotangent, *weight)


@pytest.mark.parametrize("kind", [*DENSE, *QUANTIZED])
def test_every_format(kind):
    weight, values = weight_and_values(kind, 32, 1024)
    weight = weight if kind in DENSE else interleaved(weight)
    cotangent = normal(0, 7, 32)
    gradient = pulled(jaxops.linear, normal(1, 7, 1024), cotangent, weight)
    assert_close(gradient, f64(cotangent) @ values)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_many_slabs_and_batches_with_a_scale_for_each_row(dtype):
    packed, values = weight_and_values("nvfp4", 401, 320)
    scales = np.arange(401) / 128
    weight = jaxops.QuantizedArray.from_ggml(
        packed.to_ggml(), "nvfp4", (401, 320), global_scale=scales
    )
    x, cotangent = normal(1, 3, 333, 320, dtype=dtype), normal(0, 3, 333, 401, dtype=dtype)
    gradient = pulled(jaxops.linear, x, cotangent, weight)
    assert_close(gradient, f64(cotangent) @ (values * scales[:, None]))
    with jaxops.options(threads=5):
        assert_same_bits(pulled(jaxops.linear, x, cotangent, weight), gradient)


@pytest.mark.parametrize(("kind", "inputs"), [("q5_k", 1), ("float16", 3)])
def test_experts_of_which_some_do_not_exist(kind, inputs):
    weight, values = weight_and_values(kind, 4, 20, 512)
    experts = np.random.default_rng(0).integers(-1, 5, (50, 3))
    exists, cotangent = (experts >= 0) & (experts < 4), normal(0, 50, 3, 20)
    each = np.einsum("tko,tkoi->tki", f64(cotangent) * exists[..., None], values[experts % 4])
    cotangent[~exists] = np.nan
    gradient = pulled(jaxops.expert_linear, normal(1, 50, inputs, 512), cotangent, weight, experts)
    assert_close(gradient, each.sum(1, keepdims=True) if inputs == 1 else each)


def test_a_dense_weight_and_a_bias_get_their_gradients_beside_the_input():
    x, weight, bias, cotangent = (
        normal(0, 9, 45),
        normal(1, 67, 45),
        normal(2, 67),
        normal(3, 9, 67),
    )
    gradients = jax.jit(lambda *x: jax.vjp(jaxops.linear, *x)[1](cotangent))(x, weight, bias)
    expected = f64(cotangent) @ f64(weight), f64(cotangent).T @ f64(x), f64(cotangent).sum(0)
    jax.tree.map(assert_close, gradients, expected)


def test_the_weight_stays_packed_and_the_input_is_not_kept():
    def layers(x, weight):
        return jax.lax.scan(lambda x, _: (jaxops.linear(x, weight), None), x, length=30)[0].sum()

    weight = jax.eval_shape(lambda: jaxops.quantize(jnp.zeros((2048, 2048)), "q4_k"))
    x = normal(0, 64, 2048)
    program = compiled(jax.value_and_grad(layers), x, weight)
    assert sorted(kernels_in(program)) == ["linear", "linear_backward"]
    assert program.memory_analysis().temp_size_in_bytes < 6 * x.nbytes


@pytest.mark.same_kernels_on("avx512_bf16")
@pytest.mark.parametrize("kind", ["q8_0", "bfloat16", "float16", "float32"])
def test_a_rounded_gradient_is_close_for_cotangents_of_any_size(kind):
    width = 288 if kind == "q8_0" else 283
    values = np.abs(normal(0, 203, width)).clip(0, 1)
    weight = jaxops.quantize(values, kind) if kind == "q8_0" else jnp.asarray(values, kind)
    values = jaxops.dequantize(weight) if kind == "q8_0" else weight
    cotangent = normal(1, 103, 203) * np.float32(10 ** np.linspace(-28, 30, 103))[:, None]
    cotangent[:3] = np.float32([[1], [0], [2]])  # The largest sums, and none.
    cotangent[2, 200] = np.nan

    @jax.jit
    def gradient(weight, cotangent):
        product = functools.partial(jaxops.fused_linear, weight=weight, exact_gradient=False)
        return jax.vjp(product, jnp.zeros((103, width)))[1](cotangent)[0]

    found, expected = f64(gradient(weight, cotangent)), f64(cotangent) @ f64(values)
    assert not found[1].any() and np.isnan(found[2]).all()
    found, expected, cotangent = (
        np.delete(f64(x), [1, 2], 0) for x in (found, expected, cotangent)
    )
    errors = np.abs(found - expected).max(axis=1) / np.linalg.norm(cotangent, axis=1)
    assert errors.max() < 2e-3
    rounds = kind != "float32" and not jaxops.info()["isa"].startswith("neon")
    assert (errors.mean() > 1e-5) == rounds
