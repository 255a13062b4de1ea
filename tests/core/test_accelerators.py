"""Plain JAX as GPUs and TPUs get it: its lowered programs, and its arithmetic run on the CPU."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._ops import attention_reference, products
from tests.ops import attention_oracle
from tests.ops.attention_oracle import cache_of, inputs, random_indices
from tests.ops.mamba import oracle as mamba
from tests.ops.weights import random_blocks, weight_and_values
from tests.support import assert_close, f64, normal

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
NAMES = {BF16: "bf16", F16: "f16", F32: "f32"}
EITHER_NARROW = pytest.mark.parametrize("dtype", [BF16, F16])
EITHER_ACCELERATOR = pytest.mark.parametrize("platform", ["cuda", "tpu"])
Shape = jax.ShapeDtypeStruct


@pytest.fixture(autouse=True)
def _plain_jax(quick_compiles):
    with jaxops.options(implementation="xla"):
        yield


def lowered(platform, function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def products_in(program):
    """The dtypes of each product's two factors and its result, and whether it is at HIGHEST."""
    lines = re.findall(r"stablehlo\.dot_general.*", program)
    return {(*re.findall(r"[<x](b?f\d+)>", line), "HIGHEST" in line) for line in lines}


def cache(dtype, capacity=64, batch=2):
    return jax.eval_shape(lambda: jaxops.KVCache.create(batch, capacity, 8, 128, dtype=dtype))


def packed(format, *shape):
    return jax.eval_shape(functools.partial(jaxops.quantize, format=format), Shape(shape, F32))


@functools.cache
def calls(dtype):
    """Every way to reach a product with inputs of `dtype`."""
    x, experts = Shape((5, 512), dtype), Shape((5,), jnp.int32)
    query, key = Shape((2, 300, 8, 128), dtype), Shape((2, 2000, 2, 128), dtype)
    sparse = functools.partial(jaxops.attention, kv_indices=np.zeros((2, 300, 9), np.int32))
    return {
        "dense": (jaxops.linear, x, Shape((64, 512), dtype)),
        "packed": (jaxops.linear, x, packed("q4_0", 256, 512)),
        "exact": (functools.partial(jaxops.linear, exact=True), x, packed("q8_0", 16, 512)),
        "dense experts": (jaxops.expert_linear, x, Shape((3, 64, 512), dtype), experts),
        "packed experts": (jaxops.expert_linear, x, packed("q8_0", 3, 64, 512), experts),
        "prompt": (jaxops.attention, query, key, key),
        "sparse": (sparse, query, key, key),
        "cache": (jaxops.attention, Shape((2, 1, 8, 128), dtype), cache(dtype)),
        "scan": (
            lambda each: jaxops.mamba_chunk_scan(**each),
            mamba.ssm_inputs((2, 9), dtype=dtype),
        ),
    }


@EITHER_ACCELERATOR
@EITHER_NARROW
def test_16_bit_inputs_keep_16_bit_products_with_float32_sums(platform, dtype):
    for name, call in calls(dtype).items():
        # The scan's decays span more than float16 does.
        narrow = {NAMES[dtype], "bf16"} if name == "scan" else {NAMES[dtype]}
        assert products_in(lowered(platform, *call)) == {(t, t, "f32", False) for t in narrow}, name


@EITHER_ACCELERATOR
def test_float32_inputs_keep_float32_products(platform):
    for name, call in calls(F32).items():
        assert products_in(lowered(platform, *call)) == {("f32", "f32", "f32", True)}, name


def test_the_cpu_splits_no_factor():
    for name in "packed", "cache", "scan":
        assert products_in(lowered("cpu", *calls(BF16)[name])) == {("f32", "f32", "f32", True)}


@EITHER_ACCELERATOR
def test_a_float32_activation_does_not_widen_a_weight_or_a_cache(platform):
    x, query = Shape((5, 512), F32), Shape((2, 1, 8, 128), F32)
    program = lowered(platform, jaxops.linear, x, Shape((64, 512), BF16))
    assert products_in(program) == {("bf16", "bf16", "f32", False)}
    program = lowered(platform, jaxops.attention, query, cache(F16))
    assert products_in(program) == {("f16", "f16", "f32", False)}


@EITHER_ACCELERATOR
def test_an_int8_cache_is_multiplied_as_bfloat16(platform):
    program = lowered(platform, jaxops.attention, Shape((2, 1, 8, 128), BF16), cache(jnp.int8))
    on_the_cache = "\n".join(line for line in program.splitlines() if "x64x128x" in line)
    assert products_in(on_the_cache) == {("bf16", "bf16", "f32", False)}


@EITHER_ACCELERATOR
def test_derivatives_of_16_bit_inputs_are_not_at_the_highest_precision(platform):
    def loss(x, weight, query, cache):
        outputs = jax.vmap(jaxops.linear, (0, None))(x, weight), jaxops.attention(query, cache)
        return jax.lax.psum(sum(y.astype(F32).sum() for y in outputs), "rows")

    mesh, rows = jax.make_mesh((min(jax.device_count(), 2),), ("rows",)), jax.P("rows")
    sharded = jax.shard_map(
        loss, mesh=mesh, in_specs=(rows, jax.P(), rows, rows), out_specs=jax.P()
    )

    def gradient(x, weight, query, cache):
        x, query, cache = jax.reshard((x, query, cache), jax.NamedSharding(mesh, rows))
        return jax.grad(sharded, (0, 2))(x, weight, query, cache)

    arguments = Shape((4, 512), BF16), packed("q4_0", 256, 512), *calls(BF16)["cache"][1:]
    with jax.set_mesh(mesh):
        program = lowered(platform, gradient, *arguments)
    assert {at_highest for *_, at_highest in products_in(program)} == {False}


@EITHER_ACCELERATOR
def test_packed_weights_are_decoded_a_slab_at_a_time(platform):
    weight = packed("q4_0", 32768, 4096)
    program = lowered(platform, jaxops.linear, Shape((3, 4096), BF16), weight)
    shapes = re.findall(r"tensor<([\dx]+)xb?f\d+>", program)
    assert max(math.prod(map(int, shape.split("x"))) for shape in shapes) == 32768 * 4096 // 16


@EITHER_ACCELERATOR
def test_decoding_skips_tiles_only_of_a_cache_that_takes_long_to_read(platform):
    def skips(batch, capacity):
        arguments = Shape((batch, 1, 32, 128), BF16), cache(BF16, capacity, batch)
        # A `cond` turns its predicate into an index. The choice of platform has none.
        return "(tensor<i1>) -> tensor<i32>" in lowered(platform, jaxops.attention, *arguments)

    assert not skips(1, 32768) and not skips(8, 4096)
    assert skips(1, 131072) and skips(64, 4096)


def widened_product(subscripts, a, b):
    """The same sums. XLA's CPU backend lacks some of the 16-bit products."""
    assert a.dtype == b.dtype and a.dtype in (BF16, F16)
    factors = (x.astype(F32) for x in jax.lax.optimization_barrier((a, b)))
    return jnp.einsum(subscripts, *factors, precision="highest")


class TestArithmetic:
    @pytest.fixture(autouse=True, scope="class")
    @staticmethod
    def _as_on_an_accelerator():
        jax.clear_caches()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(products, "by_platform", lambda cpu, accelerator: accelerator())
            patch.setattr(products, "_narrow_product", widened_product)
            patch.setattr(attention_reference, "_ACCELERATOR_TILE_BYTES", 1 << 18)
            yield
        jax.clear_caches()

    def test_this_is_the_accelerators_form(self):
        for name in "packed", "cache", "scan":
            assert "optimization_barrier" in lowered("cpu", *calls(BF16)[name])

    @EITHER_NARROW
    def test_float32_rows_of_any_size_times_a_16_bit_weight(self, dtype):
        weight = normal(1, 40, 300, dtype=dtype)
        x = normal(0, 5, 300) * np.float32([1e-25, 1e-7, 1, 1e6, 1e35])[:, None]
        for y, expected in zip(jaxops.linear(x, weight), f64(x) @ f64(weight).T, strict=True):
            assert_close(y, expected, 1e-6)

    @EITHER_NARROW
    def test_infinity_and_nan_go_where_they_would_in_float32(self, dtype):
        x = np.float32([[1, 1.3], [-np.inf, 1], [np.nan, 1], [0, 0], [3.4e38, 1e37]])
        weight = np.array([[1, -2], [np.inf, 1], [0, 1]], dtype)
        with np.errstate(invalid="ignore"):
            expected = (f64(x)[:, None] * f64(weight)).sum(-1)
        np.testing.assert_allclose(jaxops.linear(x, weight), expected, rtol=1e-6)

    @EITHER_NARROW
    def test_packed_weights_are_rounded_once_unless_exact(self, dtype):
        weight, values = weight_and_values("q4_k", 75, 1024)
        x = normal(0, 2, 3, 1024, dtype=dtype)
        assert_close(jaxops.linear(x, weight, exact=True), f64(x) @ values.T)
        assert_close(jaxops.linear(x, weight), f64(x) @ f64(values.astype(dtype)).T)

    @pytest.mark.parametrize(("size", "size_of_x"), [(1e3, 1e-4), (1e-10, 1e4)])
    def test_packed_weights_need_not_be_in_the_range_of_float16(self, size, size_of_x):
        data = random_blocks("nvfp4", 8, 64).to_ggml()
        weight = jaxops.QuantizedArray.from_ggml(data, "nvfp4", (8, 64), global_scale=size)
        x = (normal(0, 3, 64) * size_of_x).astype(F16)
        assert_close(jaxops.linear(x, weight), f64(x) @ f64(jaxops.dequantize(weight)).T, 2**-11)

    def test_experts_take_exact(self):
        weight, values = weight_and_values("q8_0", 3, 20, 64)
        x, experts = normal(0, 7, 64, dtype=BF16), np.arange(7) % 3
        expected = np.einsum("ri,roi->ro", f64(x), values[experts])
        assert_close(jaxops.expert_linear(x, weight, experts, exact=True), expected)

    @pytest.mark.parametrize(
        ("of_query", "of_keys", "sparse"),
        [
            (BF16, BF16, False),
            (F16, F16, False),
            (F32, BF16, True),
            (BF16, F16, True),
            (F16, BF16, False),
        ],
    )
    def test_attention(self, of_query, of_keys, sparse):
        query, key, value = inputs(2, 5, 2500, width=32, dtype=of_keys)
        query = normal(0, *query.shape, dtype=of_query)
        settings = {"is_causal": True, "softcap": 9.0, "key_value_seq_lengths": [2400, 30]}
        settings |= {"kv_indices": random_indices(0, 2, 5, 2500, 600)} if sparse else {}
        key[:, 2400:] = value[:, 2400:] = np.nan
        results = jaxops.attention(query, key, value, **settings, return_residual=True)
        jax.tree.map(assert_close, results, attention_oracle.oracle(query, key, value, **settings))

    @pytest.mark.parametrize("dtype", [F16, jnp.int8])
    def test_attention_on_a_cache_with_tiny_weights(self, dtype):
        query, key, value = inputs(1, 2, 700)
        value[:, 0], bias = 0, np.float32([14] + [0] * 699)
        held = cache_of(key, value, dtype, [600])
        expected, _ = attention_oracle.oracle(
            query, *held.read(), bias, key_value_seq_lengths=[600]
        )
        assert_close(jaxops.attention(query, held, bias=bias), expected)

    def test_gradients_keep_float32_and_see_no_hidden_nan(self):
        query, key, value = inputs(1, 3, 40, dtype=BF16)
        key[:, 30:] = value[:, 30:] = np.nan

        def gradient(dtype):
            def total(query):
                arrays = query, key.astype(dtype), value.astype(dtype)
                return jaxops.attention(*arrays, key_value_seq_lengths=[30]).sum()

            return jax.jit(jax.grad(total))(query.astype(dtype if dtype == np.float64 else F32))

        with jax.enable_x64():
            expected = np.asarray(gradient(np.float64))
        assert np.isfinite(expected).all()
        assert_close(gradient(BF16), expected)

    def test_derivatives_under_vmap_keep_their_axes(self):
        weights, x, cotangent = normal(1, 4, 4, 4, dtype=BF16), normal(0, 4, 4), normal(2, 4, 4, 4)
        y, pull_back = jax.vjp(lambda x: jax.vmap(jaxops.linear, (None, 0))(x, weights), x)
        assert_close(y, np.einsum("ti,woi->wto", f64(x), f64(weights)))
        assert_close(*pull_back(cotangent), np.einsum("wto,woi->ti", f64(cotangent), f64(weights)))

    @EITHER_NARROW
    def test_chunked_scan(self, dtype):
        arrays = mamba.ssm_inputs((2, 150), size=8, state_size=16, dtype=dtype)
        arrays["dt"] = normal(1, 2, 150, 4)
        arrays["dt"][0, 9], arrays["x"][0, 9] = 3e38, 0
        state = normal(9, 2, 4, 8, 16) * np.float32(1e-3)
        settings = {"state": state, "dt_softplus": True, "lengths": [150, 70]}
        result = jaxops.mamba_chunk_scan(**arrays, **settings)
        mamba.assert_matches(result, mamba.ssm(**arrays, **settings), state)
