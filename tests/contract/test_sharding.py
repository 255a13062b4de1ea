"""Heads, channels and output rows stay on their devices, as rows do."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._core.op import Op
from tests.contract.test_contract import (
    CASES,
    COLLECTIVES,
    DEVICES,
    GRID,
    MESHES,
    arguments_of,
    assert_matches,
    assert_one_local_call,
    expected_gradient,
    expected_of,
    for_cases,
    gradient_at,
    quickly_compiled,
)
from tests.support import assert_close, compiled, kernels_in, normal

pytestmark = [
    pytest.mark.skipif(DEVICES.size < 4, reason="needs four devices"),
    pytest.mark.usefixtures("quick_compiles"),
]


def placed(case, mesh, rows="a"):
    """With its rows over the axis `rows`, and its heads over "b"."""

    def put(x, axis, has_rows):
        axis = axis(x) if callable(axis) else axis
        spec = ["b" if i == axis else rows if i == 0 and has_rows else None for i in range(x.ndim)]
        return jax.device_put(x, NamedSharding(mesh, P(*spec)))

    return tuple(
        jax.tree.map(lambda x, i=i, axis=axis: put(x, axis, i < len(case.rows(0))), argument)
        for i, (argument, axis) in enumerate(zip(arguments_of(case), case.split, strict=True))
    )


def test_every_op_that_splits_has_a_case():
    splitting = {name for name, op in Op.declared.items() if op.split}
    assert {case.op for case in CASES if case.split} == splitting


@for_cases(lambda case: case.split)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_nothing_is_gathered(case, kind):
    mesh = Mesh(GRID, ("a", "b"), axis_types=MESHES[kind])
    expected = expected_of(case)
    for implementation in "native", "xla":
        # Plain JAX sorts all rows by their expert, so on an Auto axis they meet, as documented.
        rows_meet = (case.op, kind, implementation) == ("expert_linear", "auto", "xla")
        arguments = placed(case, mesh, None if rows_meet else "a")
        with jaxops.options(implementation=implementation):
            program = quickly_compiled(case.function, *arguments)
        assert not COLLECTIVES.search(program.as_text())
        if implementation == "native":
            assert_one_local_call(case, program)
        result = program(*arguments)
        assert_matches(case, result, expected)
        largest = max(jax.tree.leaves(result), key=lambda x: x.size)
        assert largest.addressable_data(0).size == largest.size // (2 if rows_meet else 4)


@for_cases(lambda case: case.split and case.differentiable)
def test_gradients(case):
    mesh = Mesh(GRID[..., None], ("a", "b", "unused"), axis_types=(AxisType.Explicit,) * 3)
    expected, gradient = expected_gradient(case), functools.partial(gradient_at, case)
    with jax.set_mesh(mesh):
        assert_matches(case, jax.jit(gradient)(*placed(case, mesh)), expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("groups", "is_split"), [(4, True), (2, False)])
def test_heads_split_only_between_their_groups(kind, groups, is_split):
    def step(x, dt, A, B):
        return jaxops.selective_state_update(None, x, dt, A, B, B, implementation="native")[0]

    arguments = normal(0, 1, 8, 4), normal(1, 1, 8), -np.ones(8, "f4"), normal(2, 1, groups, 8)
    x = jax.device_put(
        arguments[0], NamedSharding(Mesh(DEVICES, "b", axis_types=(kind,)), P(None, "b"))
    )
    program = compiled(step, x, *arguments[1:])
    assert kernels_in(program) == ["selective_state_update"]
    assert bool(COLLECTIVES.search(program.as_text())) != is_split
    assert_close(program(x, *arguments[1:]), step(*arguments))


def test_rows_that_the_devices_do_not_divide():
    sharding = NamedSharding(Mesh(DEVICES, "a", axis_types=(AxisType.Auto,)), P("a"))

    def norm(x):
        x = jax.lax.with_sharding_constraint(x[:7], sharding)
        return jaxops.rms_norm(x, np.ones(8, "f4"), implementation="native")

    x = normal(0, 8, 8)
    expected = x[:7] / np.sqrt(np.mean(x[:7] ** 2, axis=-1, keepdims=True) + 1e-6)
    assert_close(jax.jit(norm)(jax.device_put(x, sharding)), expected)
