"""The runs of ops that a decoder makes as one call each."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._ops import fused
from tests.ops.test_rope import frequencies_for
from tests.ops.test_rope import oracle as rope_oracle
from tests.ops.weights import QUANTIZED, in_bands, on_int8_grid, random_blocks, weight_and_values
from tests.support import assert_close, assert_same_bits, compiled, f64, kernels_in, normal


def normed(x, weight, eps):
    return x if weight is None else x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * f64(weight)


@pytest.fixture(params=["fused", "in steps"])
def form(request, monkeypatch):
    monkeypatch.setattr(fused, "fuses", lambda: request.param == "fused")


@pytest.mark.parametrize("format", QUANTIZED)
@pytest.mark.same_kernels_on("avx512_bf16")
def test_banded_weights_hold_the_same_values(kernel, format):
    weight, values = weight_and_values(format, 48, 1024)
    x = on_int8_grid(0, 19, 1024)
    products = jax.jit(lambda x, weight: [fused.project(x[:n], weight) for n in (1, 3, 19)])
    for y in products(x, in_bands(weight)):
        assert_close(y, f64(x[: len(y)]) @ values.T)


@pytest.mark.parametrize("format", ["q8_0", "nvfp4"])
def test_a_table_may_lie_in_bands(format):
    table = jaxops.quantize(normal(0, 48, 64), format)
    ids = np.int32([[0, 17, 47], [48, -1, 31]])
    expected = f64(jaxops.dequantize(table))[ids % 48] * ((ids >= 0) & (ids < 48))[..., None]
    assert_close(fused.look_up(in_bands(table), ids), expected)


def test_looking_up_copies_no_table():
    table = in_bands(random_blocks("q8_0", 4096, 512))
    program = compiled(fused.look_up, table, np.int32([[5, 70]]))
    assert program.memory_analysis().temp_size_in_bytes < table.data.nbytes / 100


@pytest.mark.parametrize(("kind", "gated"), [("q8_0", False), ("float32", True)])
@pytest.mark.same_kernels_on("avx512_bf16")
def test_experts_share_their_input(implementation, form, kind, gated):
    weight, values = weight_and_values(kind, 3, 32, 64)
    x = normal(0, 40, 1, 128) if gated else on_int8_grid(0, 40, 1, 64)
    experts = np.random.default_rng(0).integers(-1, 4, (40, 2), np.int32)
    y = fused.expert_project(x, weight if gated else in_bands(weight), experts, gated=gated)
    h = f64(x[..., 64:]) * x[..., :64] / (1 + np.exp(-f64(x[..., :64]))) if gated else f64(x)
    exists = ((experts >= 0) & (experts < 3))[..., None]
    assert_close(y, np.einsum("ti,tkoi->tko", h[:, 0], values[experts % 3]) * exists)


def test_plain_jax_takes_bands_apart_a_slab_at_a_time():
    weight, x = random_blocks("q4_0", 2096, 4096), normal(0, 1, 4096)
    with jaxops.options(implementation="xla"):
        ours, rows = (compiled(fused.project, x, each) for each in (in_bands(weight), weight))
    assert_close(ours(x, in_bands(weight)), rows(x, weight))
    extra = ours.memory_analysis().temp_size_in_bytes - rows.memory_analysis().temp_size_in_bytes
    assert extra < 0.6 * weight.nbytes


def test_a_global_scale_may_have_been_cast(implementation):
    weight, x = jaxops.quantize(normal(0, 16, 64), "nvfp4"), on_int8_grid(0, 64)
    cast = dataclasses.replace(weight, global_scale=weight.global_scale.astype(jnp.bfloat16))
    assert_close(fused.project(x, cast), f64(jaxops.dequantize(cast)) @ x)


def test_bands_go_back_to_rows():
    weight, _ = weight_and_values("q4_0", 48, 1024)
    assert not np.array_equal(in_bands(weight).data.ravel(), weight.to_ggml().ravel())
    assert_same_bits(in_bands(weight).in_rows().to_ggml(), weight.to_ggml())


@pytest.mark.parametrize(("tokens", "gated"), [(1, False), (2, True), (30, True)])
@pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16")
def test_the_steps_around_a_product(implementation, form, tokens, gated):
    weight, values = weight_and_values("float16", 67, 45)
    x, residual = normal(0, tokens, 90 if gated else 45), normal(1, tokens, 67)
    norm = normal(2, 45, dtype=jnp.bfloat16)
    y = fused.project(x, weight, gated=gated, norm=norm, eps=0.1, residual=residual, factor=0.3)
    h = f64(x[:, 45:]) * x[:, :45] / (1 + np.exp(-f64(x[:, :45]))) if gated else f64(x)
    assert_close(y, residual + 0.3 * normed(h, norm, 0.1) @ values.T)


@pytest.mark.parametrize(("pairs", "head_norms"), [(9, False), (4, True), (0, False)])
@pytest.mark.same_kernels_on("avx512_vnni", "avx512_bf16")
def test_rope_append(implementation, form, pairs, head_norms):
    qkv, positions = normal(0, 2, 5, 10, 18), np.arange(10, dtype=np.int32).reshape(2, 5) * 70
    norms = [normal(seed, 18) if head_norms else None for seed in (1, 2)]
    frequencies = frequencies_for(pairs)
    cache = jaxops.KVCache.create(2, 4, 2, 18, dtype=jnp.float32)
    query, cache = fused.rope_append(
        cache, qkv.reshape(2, 5, -1), positions, frequencies, np.int32([5, 2]), *norms, 0.1
    )
    expected_query, expected_key = (
        rope_oracle(normed(f64(x), norm, 0.1), positions, frequencies)
        for x, norm in zip((qkv[:, :, :6], qkv[:, :, 6:8]), norms, strict=True)
    )
    held = (np.arange(4) < np.array([[4], [2]]))[..., None, None]
    key, value = cache.read()
    assert_close(query, expected_query)
    assert_close(key, expected_key[:, :4] * held)
    assert_close(value, qkv[:, :4, 8:] * held)
    assert (cache.lengths.tolist(), cache.overflowed.tolist()) == ([4, 2], [True, False])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="It names the CPU's kernels")
def test_without_fusion_each_op_takes_its_own_kernel(monkeypatch):
    monkeypatch.setattr(fused, "fuses", lambda: False)
    weight = in_bands(weight_and_values("q4_0", 48, 1024)[0])
    program = compiled(lambda x: fused.project(x, weight, norm=x[0]), normal(0, 2, 1024))
    assert kernels_in(program) == ["rms_norm", "linear"]
