"""Exported programs on meshes, and in other processes."""

import functools

import jax
import numpy as np
import pytest
from jax import export
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._core.dispatch import Kernel
from jaxops._core.op import Op
from tests.exporting import PLATFORMS, round_trip
from tests.support import assert_close, kernels_in, normal

pytestmark = [
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="about the CPU's kernels"),
    pytest.mark.usefixtures("quick_compiles"),
]


def best_two(x):
    return jaxops.top_k(x, 2)[0]


def sharded(shape, kind, spec):
    sharding = NamedSharding(jax.make_mesh((4,), "a", (kind,)), spec)
    return jax.ShapeDtypeStruct(export.symbolic_shape(shape), np.float32, sharding=sharding)


def check_best_two(exported, sharding):
    x = jax.device_put(normal(0, 8, 40), sharding)
    with jax.set_mesh(sharding.mesh):
        program = jax.jit(exported.call).lower(x).compile()
        assert_close(program(x), np.sort(x)[:, :-3:-1])
    return program


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("a"), P(None, "a")], ids=["rows", "columns"])
@pytest.mark.parametrize("shape", ["8, 40", "4 * b, 4 * n + 8"])
def test_plain_jax_on_a_mesh(kind, spec, shape):
    x = sharded(shape, kind, spec)
    with jaxops.options(implementation="xla"):
        check_best_two(round_trip(best_two, x), x.sharding)


@pytest.mark.parametrize(("shape", "kernels"), [("8, 40", ["top_k"]), ("4 * b, 40", [])])
def test_an_explicit_mesh_keeps_kernels_of_known_sizes(shape, kernels):
    x = sharded(shape, AxisType.Explicit, P("a"))
    exported = round_trip(best_two, x, disabled_checks=jaxops.export_checks())
    program = check_best_two(exported, x.sharding)
    assert kernels_in(program) == kernels
    assert not kernels or "all-gather" not in program.as_text()


def test_a_kernel_that_a_symbolic_size_may_not_fit(monkeypatch):
    def misfit(x, **_):
        return None if x.shape[0] <= 16 else "too many rows"

    def lowered(**settings):
        x = jax.ShapeDtypeStruct(export.symbolic_shape("b, 7"), np.float32)
        function = functools.partial(jaxops.top_k, k=2, **settings)
        return round_trip(function, x, disabled_checks=jaxops.export_checks()).mlir_module()

    monkeypatch.setitem(Op.declared["top_k"].kernels, "cpu", Kernel(misfit=misfit))
    assert "@jaxops_top_k" not in lowered()
    with pytest.raises(ValueError, match=r"a symbolic size may not fit it.*'b' <= '16'"):
        lowered(implementation="native")
    monkeypatch.setitem(Op.declared["top_k"].kernels, "cpu", Kernel(scratch=lambda x, **_: x.size))
    with pytest.raises(ValueError, match="working memory depends on a symbolic size"):
        lowered(implementation="native", sorted=False)


def test_the_checks_let_no_other_call_through():
    x = normal(0, 8)
    with pytest.raises(ValueError, match="jaxops_top_k"):
        round_trip(best_two, x)
    with pytest.raises(ValueError, match="strangers"):
        function = jax.ffi.ffi_call("strangers", jax.ShapeDtypeStruct((), np.float32))
        round_trip(function, x, disabled_checks=jaxops.export_checks())


def test_a_kernel_beside_other_platforms_and_with_its_derivative():
    x = jax.ShapeDtypeStruct(export.symbolic_shape("b, 3"), np.float32)
    settings = {"platforms": PLATFORMS, "disabled_checks": jaxops.export_checks()}
    exported = export.export(jax.jit(best_two), **settings)(x)
    assert "@jaxops_top_k" in exported.mlir_module()
    loaded = export.deserialize(exported.serialize(vjp_order=1))
    gradient = jax.grad(lambda x: loaded.call(x).sum())(np.float32([[3, 1, 2]]))
    np.testing.assert_array_equal(gradient, [[1, 0, 1]])
