"""Interleaved rows hold the same values, for every op and on every mesh."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests.ops.weights import QUANTIZED, interleaved, on_int8_grid, random_blocks, weight_and_values
from tests.support import assert_close, assert_same_bits, compiled, f64, normal

ON_CPU = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU repacks")
ON_FOUR = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
MESHES = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
COLLECTIVES = re.compile(r"all-gather|all-reduce|all-to-all|collective-permute")


def by_rows(weight, kind, axes=("a", "b")):
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b"), axis_types=(kind, kind))
    return jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, P(axes))), weight)


@pytest.mark.parametrize("format", QUANTIZED)
@pytest.mark.same_kernels_on("avx512_bf16")
def test_products_in_every_format(kernel, format):
    weight, values = weight_and_values(format, 48, 1024)
    x = on_int8_grid(0, 19, 1024)

    def products(x, weight):
        rounded = [jaxops.linear(x[:count], weight) for count in (1, 3, 19)]
        return *rounded, jaxops.linear(x, weight, exact=True)

    for y in jax.jit(products)(x, interleaved(weight)):
        assert_close(y, f64(x[: len(y)]) @ values.T)


@pytest.mark.parametrize("format", ["q4_0", "q8_0", "q4_k", "q3_k"])
@pytest.mark.same_kernels_on("avx512_bf16")
def test_every_way_through_a_tall_matrix_gives_the_same_bits(kernel, format):
    """One token reads four streams of rows at once, a few share a tile, and more take panels."""
    weight, values = weight_and_values(format, 624, 1536)
    x = on_int8_grid(0, 17, 1536)

    @jax.jit
    def products(x, weight):
        return [jaxops.linear(x[:count], weight) for count in (1, 2, 4, 5, 17)]

    with jaxops.options(threads=1):
        *fewer, whole = products(x, interleaved(weight))
    assert_close(whole, f64(x) @ values.T)
    for y in fewer:
        assert_same_bits(y, np.asarray(whole)[: len(y)])


@pytest.mark.parametrize("format", ["iq2_s", "iq3_xxs", "iq3_s"])
@pytest.mark.same_kernels_on("avx512_bf16")
def test_the_other_ops_are_given_the_code_book(kernel, format):
    stack, values = weight_and_values(format, 2, 16, 512)
    x, ids, experts = on_int8_grid(0, 3, 512), np.int32([15, 0, 6]), np.int32([1, 0, 1])

    @jax.jit
    def results(x, stack, matrix):
        products = jaxops.expert_linear(x, stack, experts), jaxops.fused_linear(x, matrix)
        return *products, jaxops.embed(matrix, ids)

    routed, fused, rows = results(x, interleaved(stack), interleaved(stack[1]))
    assert_close(routed, np.einsum("ti,toi->to", f64(x), values[experts]))
    assert_close(fused, f64(x) @ values[1].T)
    np.testing.assert_array_equal(rows, values[1, ids])


def test_embed_and_dequantize(implementation):
    table, values = weight_and_values("nvfp4", 48, 64)
    ids = np.int32([[0, 17, 47], [48, -1, 31]])
    expected = values[ids % 48] * ((ids >= 0) & (ids < 48))[..., None]
    np.testing.assert_array_equal(jaxops.embed(interleaved(table), ids), expected)
    np.testing.assert_array_equal(jaxops.dequantize(interleaved(table)), values)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.same_kernels_on("avx512_bf16")
def test_experts_that_share_their_input(implementation, exact):
    weight, values = weight_and_values("q8_0", 3, 32, 64)
    x = on_int8_grid(0, 40, 1, 64)
    experts = np.random.default_rng(0).integers(-1, 4, (40, 2), np.int32)
    y = jaxops.expert_linear(x, interleaved(weight), experts, exact=exact)
    exists = ((experts >= 0) & (experts < 3))[..., None]
    assert_close(y, np.einsum("ti,tkoi->tko", f64(x[:, 0]), values[experts % 3]) * exists)


@ON_CPU
def test_a_kernel_is_given_no_copy_of_the_table_or_of_a_shared_input():
    table = jax.eval_shape(lambda: jaxops.quantize(jnp.zeros((2, 4096, 512)), "q8_0").repack())
    x, ids = normal(0, 64, 1, 512), np.zeros((64, 8), np.int32)
    for program in (
        compiled(jaxops.expert_linear, x, table, ids),
        compiled(jaxops.embed, jax.eval_shape(lambda table: table[0], table), ids),
    ):
        assert program.memory_analysis().temp_size_in_bytes < x.nbytes


def test_plain_jax_takes_groups_apart_a_slab_at_a_time():
    weight, x = random_blocks("q4_0", 2096, 4096), normal(0, 1, 4096)
    plain = functools.partial(jaxops.linear, implementation="xla")
    ours, rows = (compiled(plain, x, each) for each in (interleaved(weight), weight))
    assert_close(ours(x, interleaved(weight)), rows(x, weight))
    extra = ours.memory_analysis().temp_size_in_bytes - rows.memory_analysis().temp_size_in_bytes
    assert extra < 0.6 * weight.nbytes


@ON_CPU
def test_repack_interleaves_words_and_to_ggml_undoes_it():
    weight = random_blocks("q4_0", 2, 32, 64)
    data = np.asarray(weight.to_ggml())
    for repacked in weight.repack(), jax.jit(jaxops.QuantizedArray.repack)(weight):
        assert repr(repacked) == "QuantizedArray(q4_0, (2, 32, 64), repacked)"
        assert (repacked.ndim, repacked.nbytes) == (3, weight.nbytes)
        assert_same_bits(repacked._data[1, 1, 2, 12:16], data[1, 16 + 3, 8:12])
        assert_same_bits(repacked._data, interleaved(weight)._data)
        assert_same_bits(repacked.to_ggml(), data)
        assert repacked.repack() is repacked


def test_what_would_not_gain_is_left_as_it_is():
    for shape in (24, 64), (16, 32), (64,), (0, 64):
        weight = random_blocks("q4_0", *shape)
        assert weight.repack() is weight
    weight = random_blocks("q4_0", 16, 64)
    with jaxops.options(implementation="xla"):
        assert weight.repack() is weight


@ON_CPU
@ON_FOUR
@MESHES
def test_repack_keeps_each_devices_rows(kind):
    weight = random_blocks("q4_0", 64, 64)
    sharded = by_rows(weight, kind)
    program = compiled(jaxops.QuantizedArray.repack, sharded)
    assert not COLLECTIVES.search(program.as_text())
    for repacked in sharded.repack(), program(sharded):
        assert repacked._data.sharding.shard_shape(repacked._data.shape) == (1, 9, 64)
        assert repacked.to_ggml().sharding.is_equivalent_to(sharded.to_ggml().sharding, 2)
        assert_same_bits(repacked._data, interleaved(weight)._data)
    half_groups = by_rows(random_blocks("q4_0", 32, 64), kind)
    assert half_groups.repack() is half_groups


@ON_FOUR
@MESHES
@pytest.mark.parametrize(
    ("layout", "rows", "axes"), [(interleaved, 192, ("a", "b")), (lambda q: q, 150, "b")]
)
def test_plain_jax_gathers_no_slab(kind, layout, rows, axes):
    scale = np.linspace(1, 2, rows)
    data = random_blocks("nvfp4", rows, 512).to_ggml()
    weight = jaxops.QuantizedArray.from_ggml(data, "nvfp4", (rows, 512), global_scale=scale)
    x, sharded = normal(0, 2, 512), by_rows(layout(weight), kind, axes)
    program = compiled(functools.partial(jaxops.linear, implementation="xla"), x, sharded)
    assert not COLLECTIVES.search(program.as_text())
    assert kind == AxisType.Explicit or " while(" in program.as_text()
    assert_close(program(x, sharded), x @ f64(jaxops.dequantize(weight)).T)


@ON_FOUR
def test_plain_jax_gathers_no_expert():
    weight, values = weight_and_values("q8_0", 2, 192, 512)
    mesh = Mesh(jax.devices()[:4], "a", axis_types=(AxisType.Auto,))
    sharded = jax.device_put(interleaved(weight), NamedSharding(mesh, P(None, "a")))
    x, experts = normal(0, 1, 512), np.int32([1, 0])
    plain = functools.partial(jaxops.expert_linear, implementation="xla")
    program = compiled(plain, x, sharded, experts)
    assert not COLLECTIVES.search(program.as_text())
    assert_close(program(x, sharded, experts), values[experts] @ x[0])


def test_a_stack_can_be_mapped_but_rows_cannot():
    stack, values = weight_and_values("q8_0", 3, 32, 64)
    stack = interleaved(stack)
    np.testing.assert_array_equal(jax.vmap(jaxops.dequantize)(stack), values)
    for attempt in (
        lambda: jax.vmap(jaxops.dequantize)(stack[0]),
        lambda: lax.map(jaxops.dequantize, stack[0]),
        lambda: jax.vmap(jax.jit(jaxops.dequantize), in_axes=1)(stack),
    ):
        with pytest.raises(ValueError, match="rows of a repacked array cannot be mapped"):
            attempt()


def test_the_leaves_of_the_other_layout_are_refused():
    weight = random_blocks("q4_0", 32, 64)
    for own, other in (weight, interleaved(weight)), (interleaved(weight), weight):
        with pytest.raises(ValueError, match="in another layout than its own"):
            jaxops.dequantize(dataclasses.replace(own, _data=other._data))
