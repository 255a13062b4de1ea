"""Every op survives `jax.export` with symbolic sizes, in plain JAX and as a kernel."""

import jax
import pytest
from jax import export

import jaxops
from tests.contract.test_contract import (
    PLATFORM,
    arguments_of,
    assert_matches,
    expected_of,
    for_cases,
)
from tests.exporting import ANY_PLATFORM, PLATFORMS, round_trip
from tests.support import assert_same_bits, needs_cpu_kernels, normal

pytestmark = pytest.mark.usefixtures("quick_compiles")


def resized(case, make, batch, sizes):
    """The arguments, each leaf as `make(leaf, shape)`. `sizes` maps old sizes to new ones."""

    def leaf(x, *rows):
        return make(x, (*rows, *(sizes.get(n, n) for n in x.shape[len(rows) :])))

    rows = jax.tree.map(lambda x: leaf(x, batch), case.rows(0))
    return (*rows, *jax.tree.map(leaf, case.shared(0)))


def symbolic_arguments(case):
    batch, *sizes = export.symbolic_shape(", ".join(["batch", *case.symbolic.values()]))
    sizes = dict(zip(case.symbolic, sizes, strict=True))
    return resized(case, lambda x, shape: jax.ShapeDtypeStruct(shape, x.dtype), batch, sizes)


def assert_runs_at_smaller_sizes(case, exported):
    sizes = {n: n - min(5, min(case.symbolic) - 1) for n in case.symbolic}
    arguments = resized(case, lambda x, shape: x[(*map(slice, shape), ...)], 1, sizes)
    with jaxops.options(implementation="native"):
        expected = jax.jit(case.function)(*arguments)
    assert_matches(case, jax.jit(exported.call)(*arguments), expected)


@for_cases()
@pytest.mark.slow
def test_plain_jax(case):
    specs = symbolic_arguments(case)
    with jaxops.options(implementation="xla"):
        portable = round_trip(case.function, *specs, platforms=PLATFORMS)
        # What only accelerators compute also runs here, once the check of the platform is off.
        foreign = round_trip(case.function, *specs, platforms=["tpu"], disabled_checks=ANY_PLATFORM)
    assert_matches(case, jax.jit(portable.call)(*arguments_of(case)), expected_of(case))
    assert_runs_at_smaller_sizes(case, foreign)


@pytest.mark.skipif(PLATFORM != "cpu", reason="a GPU's kernels are chosen by size")
@for_cases()
def test_kernels(case):
    checks = jaxops.export_checks()
    exported = round_trip(case.function, *symbolic_arguments(case), disabled_checks=checks)
    assert f"@jaxops_{case.op}(" in exported.mlir_module()
    assert_runs_at_smaller_sizes(case, exported)


@needs_cpu_kernels
def test_a_backward_kernel():
    gradient = jax.grad(lambda x: jaxops.attention(x, x, x).sum())
    spec = jax.ShapeDtypeStruct(export.symbolic_shape("b, t, 2, 8"), "float32")
    exported, x = (
        round_trip(gradient, spec, disabled_checks=jaxops.export_checks()),
        normal(0, 3, 5, 2, 8),
    )
    assert "@jaxops_attention_backward(" in exported.mlir_module()
    assert_same_bits(exported.call(x), gradient(x))
