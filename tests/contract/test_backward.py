"""Under differentiation ops keep their kernels, and backward kernels compose like any op."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._core import native
from jaxops._core.op import Op
from tests.contract import test_sharding
from tests.contract.test_contract import (
    CASES,
    DEVICES,
    GRID,
    MESHES,
    arguments_of,
    as_function_of_floats,
    assert_matches,
    axes,
    expected_gradient,
    gradient_at,
    quickly_compiled,
    stacked,
)
from tests.support import assert_close, assert_same_bits, kernels_in, needs_cpu_kernels, normal

pytestmark = [needs_cpu_kernels, pytest.mark.usefixtures("quick_compiles")]

WITH_BACKWARD = {x.op: x for x in reversed(CASES) if Op.declared[x.op].backward and x.split}
for_each_op = pytest.mark.parametrize("case", WITH_BACKWARD.values(), ids=WITH_BACKWARD)


def with_both_kernels(case, function, *arguments):
    program = quickly_compiled(function, *arguments)
    assert sorted(kernels_in(program)) == [case.op, f"{case.op}_backward"]
    return program


def test_each_declared_backward_kernel_is_built():
    assert native.backend("cpu").backward == {f"{name}_backward" for name in WITH_BACKWARD}


@pytest.mark.parametrize("op", ["attention", "linear", "fused_linear", "rms_norm", "top_k"])
def test_a_value_has_the_same_bits_under_grad(op):
    case = next(case for case in CASES if case.op == op)
    leaves, tree = jax.tree.flatten(arguments_of(case))

    def both(*leaves):
        function = lambda *leaves: case.function(*tree.unflatten(leaves))  # noqa: E731
        return function(*leaves), jax.vjp(function, *leaves)[0]

    jax.tree.map(assert_same_bits, *jax.jit(both)(*leaves))


@for_each_op
def test_vmap_of_grad_is_one_call(case):
    """Each example gets its own gradient of what all share."""
    arguments, _ = stacked(case, 2)
    each = jax.vmap(functools.partial(gradient_at, case), axes(case, 0, None))
    gradients = with_both_kernels(case, each, *arguments)(*arguments)
    assert_matches(case, jax.tree.map(lambda x: x[0], gradients), expected_gradient(case))


@pytest.mark.parametrize("op", ["attention", "causal_conv1d", "linear"])
@pytest.mark.slow
def test_higher_derivatives_and_mapped_tangents(op):
    case = WITH_BACKWARD[op]
    loss, floats = as_function_of_floats(case, arguments_of(case))
    direction = {i: normal(i, *x.shape, dtype=x.dtype) for i, x in floats.items()}

    def slope(x, v):
        return jax.jvp(loss, (x,), (v,))[1]

    def along(x):
        return sum(map(jnp.vdot, *map(jax.tree.leaves, (jax.grad(loss)(x), direction))))

    def over_reverse(x):
        return jax.jvp(jax.grad(loss), (x,), (direction,))[1]

    def others(x):
        both = jax.tree.map(lambda v: np.stack([v, 2 * v]), direction)
        slopes = jax.vmap(slope, (None, 0))(x, both)
        return jax.grad(along)(x), jax.grad(slope)(x, direction), slopes / along(x)

    with jaxops.options(implementation="xla"):
        expected = jax.jit(over_reverse)(floats)
    *curvatures, ratios = jax.jit(others)(floats)
    assert_close(ratios, [1, 2], 1e-4)
    for curvature in jax.jit(over_reverse)(floats), *curvatures:
        assert_matches(case, curvature, expected)


@pytest.mark.skipif(DEVICES.size < 4, reason="needs four devices")
@for_each_op
def test_on_auto_axes_only_sums_cross_devices(case):
    arguments = test_sharding.placed(case, Mesh(GRID, ("a", "b"), axis_types=MESHES["auto"]))
    program = with_both_kernels(case, functools.partial(gradient_at, case), *arguments)
    assert "all-gather" not in program.as_text()
    assert_matches(case, program(*arguments), expected_gradient(case))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_kv_head_that_devices_share_gets_all_their_gradients(kind):
    def loss(query, key, implementation=None):
        return jnp.sum(jaxops.attention(query, key, key, implementation=implementation) ** 2)

    query, key, mesh = (
        normal(0, 9, 4, 8),
        normal(1, 9, 1, 8),
        Mesh(DEVICES, "b", axis_types=(kind,)),
    )
    expected = jax.jit(jax.grad(functools.partial(loss, implementation="xla"), 1))(query, key)
    with jax.set_mesh(mesh):
        query = jax.device_put(query, NamedSharding(mesh, P(None, "b")))
        assert_close(jax.jit(jax.grad(loss, 1))(query, key), expected)


@pytest.mark.parametrize("op", [jaxops.linear, lambda x, w: jaxops.rms_norm(x, w[0])])
def test_second_derivatives_of_a_loop(op):
    def both(x):
        gradient = jax.grad(lambda x: jnp.sum(jax.lax.map(lambda x: op(x, weight), x) ** 3))
        return jax.jvp(gradient, (x,), (x,))[1], jax.grad(lambda x: jnp.sum(gradient(x) ** 2))(x)

    x, weight = normal(0, 2, 3, 8), normal(1, 5, 8)
    with jaxops.options(implementation="xla"):
        expected = jax.jit(both)(x)
    jax.tree.map(assert_close, jax.jit(both)(x), expected)


def test_each_example_of_a_sharded_map_gets_its_gradient_of_a_scalar():
    def loss(x, scale):
        return jnp.sum(jaxops.attention(x, x, x, scale=scale) ** 2)

    each, x = jax.jit(jax.vmap(jax.grad(loss, 1), (0, None))), normal(0, 4, 5, 2, 8)
    rows = NamedSharding(Mesh(DEVICES, "a", axis_types=(AxisType.Explicit,)), P("a"))
    assert_close(each(jax.device_put(x, rows), np.float32(0.3)), each(x, np.float32(0.3)))


def test_the_gradient_of_unsorted_top_k_follows_the_kernels_order():
    x, weights = normal(0, 3, 500), normal(1, 3, 40)
    _, indices = jaxops.top_k(x, 40, sorted=False)
    assert (indices != jaxops.top_k(x, 40, sorted=False, implementation="xla")[1]).any()
    expected = np.zeros_like(x)
    np.put_along_axis(expected, np.asarray(indices), weights, -1)
    gradient = jax.grad(lambda x: jnp.vdot(jaxops.top_k(x, 40, sorted=False)[0], weights))(x)
    assert_same_bits(gradient, expected)
