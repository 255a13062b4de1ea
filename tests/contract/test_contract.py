"""The rules for every op: each transformation keeps the values, and keeps the kernel."""

import dataclasses
import functools
import importlib
import operator
import pkgutil
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops import _ops
from jaxops._core.op import Op
from tests.contract.case import BATCH, all_cases
from tests.support import (
    assert_close,
    assert_same_bits,
    compiled,
    f64,
    kernels_in,
    normal,
    strictly,
)

CASES = all_cases()
PLATFORM = {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
DEVICES = np.array(jax.devices()[:4])
GRID = DEVICES.reshape((2, 2) if DEVICES.size == 4 else (-1, 1))
STEP = 2**-11
COLLECTIVES = re.compile(r"all-gather|all-reduce|all-to-all|collective-permute")


def for_cases(wanted=lambda case: True):
    cases = [case for case in CASES if wanted(case)]
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@pytest.fixture(autouse=True)
def _force_kernels(quick_compiles):
    with jaxops.options(implementation="native"):
        yield


def reference(case, *arguments):
    with jaxops.options(implementation="xla"):
        return jax.jit(case.function)(*arguments)


@functools.cache  # It outlives a module's compiled programs.
def expected_of(case, seed=0):
    return jax.device_get(reference(case, *arguments_of(case, seed)))


def quickly_compiled(function, *arguments):
    """Which kernels and collectives it has does not depend on the code generator."""
    return jax.jit(function).lower(*arguments).compile()


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def assert_matches(case, actual, expected):
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if jnp.issubdtype(x.dtype, jnp.floating):
            assert_close(x, y, case.tolerance)
        else:
            np.testing.assert_array_equal(x, y)


def assert_one_local_call(case, program):
    if PLATFORM == "cpu" or case.op in jaxops.info()["kernels"][PLATFORM]:
        assert sorted(kernels_in(program)) == sorted([case.op, *case.helpers])
        assert not COLLECTIVES.search(program.as_text())
    else:
        assert case.op not in kernels_in(program)


def check(case, function, arguments, expected):
    program = quickly_compiled(function, *arguments)
    assert_one_local_call(case, program)
    result = program(*arguments)
    assert_matches(case, result, expected)
    return result


def axes(case, rows, shared):
    return (rows,) * len(case.rows(0)) + (shared,) * len(case.shared(0))


def arguments_of(case, seed=0):
    return (*case.rows(seed), *case.shared(0))


def stacked(case, count):
    """`count` sets of rows on a new first axis, the shared arguments, and the expected results."""
    rows = stack([case.rows(seed) for seed in range(count)])
    expected = stack([expected_of(case, seed) for seed in range(count)])
    return (*rows, *case.shared(0)), expected


def placed(case, arguments, mesh, spec):
    shardings = axes(case, NamedSharding(mesh, spec), NamedSharding(mesh, P()))
    return tuple(map(jax.device_put, arguments, shardings))


def test_every_declared_op_has_a_case_and_a_cpu_kernel():
    for module in pkgutil.iter_modules(_ops.__path__, f"{_ops.__name__}."):
        importlib.import_module(module.name)
    assert {case.op for case in CASES} == set(Op.declared) == set(jaxops.info()["kernels"]["cpu"])


@for_cases()
def test_eager_and_jit(case):
    arguments = arguments_of(case)
    result = check(case, case.function, arguments, expected_of(case))
    assert_matches(case, case.function(*arguments), result)


@for_cases()
def test_xla_calls_no_kernel(case):
    with jaxops.options(implementation="xla"):
        assert "jaxops_" not in jax.jit(case.function).lower(*arguments_of(case)).as_text()


@for_cases()
def test_bits_do_not_depend_on_threads(case):
    def run(threads):
        with jaxops.options(threads=threads):
            return jax.jit(case.function)(*arguments_of(case))

    jax.tree.map(assert_same_bits, run(1), run(3))


@for_cases()
def test_x64_changes_nothing(case):
    expected = expected_of(case)
    with jax.enable_x64():
        check(case, case.function, arguments_of(case), expected)
        assert_matches(case, reference(case, *arguments_of(case)), expected)


@for_cases()
def test_strict_modes_change_nothing(case):
    arguments = arguments_of(case)
    loss, floats = as_function_of_floats(case, arguments)
    functions = [(case.function, arguments)] + [(jax.grad(loss), (floats,))] * case.differentiable
    for function, inputs in functions:
        expected = jax.eval_shape(function, *inputs)
        with strictly():
            actual = jax.eval_shape(function, *inputs)
        chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)


@for_cases()
def test_empty_batch(case):
    arguments = (*jax.tree.map(lambda x: x[:0], case.rows(0)), *case.shared(0))
    expected = jax.tree.map(lambda x: np.asarray(x)[:0], expected_of(case))
    for result in jax.jit(case.function)(*arguments), reference(case, *arguments):
        chex.assert_trees_all_equal_shapes_and_dtypes(result, expected)


@for_cases()
def test_scan_of_a_checkpoint(case):
    count, step = len(case.rows(0)), jax.checkpoint(case.function)

    def scanned(*arguments):
        return lax.map(lambda rows: step(*rows, *arguments[count:]), arguments[:count])

    check(case, scanned, *stacked(case, 3))


@for_cases()
def test_nested_vmap(case):
    arguments, expected = stacked(case, 6)
    count, in_axes = len(case.rows(0)), axes(case, 0, None)

    def split(tree):
        return jax.tree.map(lambda x: x.reshape(2, 3, *x.shape[1:]), tree)

    function = jax.vmap(jax.vmap(case.function, in_axes), in_axes)
    arguments = (*split(arguments[:count]), *arguments[count:])
    check(case, function, arguments, split(expected))
    loops_and_calls, _ = quickly_compiled(function, *arguments).as_text().split("\nENTRY ")
    assert 'custom_call_target="jaxops_' not in loops_and_calls


@for_cases(lambda case: case.shared(0))
def test_vmap_over_the_shared_arguments(case):
    shared = [case.shared(seed) for seed in range(3)]
    expected = stack([reference(case, *case.rows(0), *each) for each in shared])
    function = jax.vmap(case.function, axes(case, None, 0))
    check(case, function, (*case.rows(0), *stack(shared)), expected)


@for_cases()
def test_pmap(case):
    arguments, expected = stacked(case, DEVICES.size)
    function = jax.pmap(case.function, in_axes=axes(case, 0, None))
    assert_one_local_call(case, function.lower(*arguments).compile())
    assert_matches(case, function(*arguments), expected)


@for_cases()
def test_shard_map(case):
    mesh, arguments = Mesh(DEVICES, "rows"), arguments_of(case)
    specs = {"mesh": mesh, "in_specs": axes(case, P("rows"), P()), "out_specs": P("rows")}
    function = jax.shard_map(case.function, **specs)
    check(case, function, placed(case, arguments, mesh, P("rows")), expected_of(case))


MESHES = {
    "auto": (AxisType.Auto, AxisType.Auto),
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}


@for_cases()
@pytest.mark.parametrize("kind", MESHES)
def test_sharded_jit(case, kind):
    mesh, arguments = Mesh(GRID, ("a", "b"), axis_types=MESHES[kind]), arguments_of(case)
    sharded = placed(case, arguments, mesh, P(("a", "b")))

    def widened(results):
        """On a mixed mesh `jit` itself gathers any result that has no unsharded axis."""
        return jax.tree.map(lambda y: y[..., None], results) if kind == "mixed" else results

    expected = widened(expected_of(case))
    result = check(case, lambda *inputs: widened(case.function(*inputs)), sharded, expected)
    for x in jax.tree.leaves(result):
        assert x.sharding.shard_shape(x.shape)[0] == x.shape[0] // DEVICES.size


@for_cases()
def test_plain_jax_keeps_to_each_devices_rows(case):
    mesh = Mesh(GRID, ("a", "b"), axis_types=MESHES["explicit"])
    sharded = placed(case, arguments_of(case), mesh, P(("a", "b")))
    with jaxops.options(implementation="xla"):
        program = quickly_compiled(case.function, *sharded)
    assert not COLLECTIVES.search(program.as_text())
    assert_matches(case, program(*sharded), expected_of(case))


@for_cases()
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.slow
def test_vmap_over_a_sharded_axis(case, kind):
    mesh = Mesh(GRID, ("a", "b"), axis_types=MESHES[kind])
    arguments, expected = stacked(case, 2)
    sharded = placed(case, arguments, mesh, P("a", "b"))
    with jax.set_mesh(mesh):
        function = jax.vmap(case.function, axes(case, 0, None))
        check(case, function, sharded, expected)
        if kind == "explicit":
            with jaxops.options(implementation="xla"):
                assert_matches(case, jax.jit(function)(*sharded), expected)


def as_function_of_floats(case, arguments):
    """A sum over the finite float results, and the float leaves that it depends on."""
    leaves, tree = jax.tree.flatten(arguments, lambda x: isinstance(x, jaxops.QuantizedArray))
    floats = {
        i: x
        for i, x in enumerate(leaves)
        if not isinstance(x, jaxops.QuantizedArray) and jnp.issubdtype(x.dtype, jnp.floating)
    }

    def loss(floats):
        results = case.function(*tree.unflatten([floats.get(i, x) for i, x in enumerate(leaves)]))
        results = [y for y in jax.tree.leaves(results) if jnp.issubdtype(y.dtype, jnp.floating)]
        return sum(
            jnp.sum((jnp.where(jnp.isfinite(y), y, 0).astype(float) + 1) ** 2) for y in results
        )

    return loss, floats


def gradient_at(case, *arguments):
    loss, floats = as_function_of_floats(case, arguments)
    return jax.grad(loss)(floats)


@functools.cache
def expected_gradient(case):
    return jax.device_get(jax.jit(functools.partial(gradient_at, case))(*arguments_of(case)))


@for_cases(lambda case: case.differentiable)
def test_derivatives_match_finite_differences(case):
    loss, floats = as_function_of_floats(case, arguments_of(case))
    gradient = expected_gradient(case)
    direction = {i: normal(i, *x.shape, dtype=x.dtype) * abs(x) for i, x in floats.items()}
    _, slope = jax.jit(lambda x, v: jax.jvp(loss, (x,), (v,)))(floats, direction)

    with jax.enable_x64(), jaxops.options(implementation="xla"):
        value, changes = jax.jit(loss), {}
        for i, x in floats.items():
            wide = jax.tree.map(f64, floats)
            ahead, behind = (
                value(wide | {i: f64(x) + step * f64(direction[i])}) for step in (STEP, -STEP)
            )
            changes[i] = float(ahead - behind) / (2 * STEP)
    assert any(changes.values())
    for i, change in changes.items():
        terms = f64(gradient[i]) * f64(direction[i])
        assert abs(terms.sum() - change) <= 1e-2 * np.linalg.norm(terms), i
    assert slope == pytest.approx(sum(changes.values()), abs=1e-2 * sum(map(abs, changes.values())))


@for_cases(lambda case: case.op in ("linear", "causal_conv1d") or case.variant == "float32")
def test_derivatives_of_a_map_over_any_one_argument(case):
    """In plain JAX these ops map another axis than the first, or leave a result unmapped."""

    def of_map(implementation):
        losses = []
        for i in range(len(arguments)):
            mapped = jax.vmap(case.function, [0 if j == i else None for j in range(len(arguments))])
            each = stack([(*case.rows(seed), *case.shared(seed))[i] for seed in range(BATCH)])
            weighted = dataclasses.replace(case, function=lambda *xs, f=mapped: uneven(f(*xs)))
            losses.append(
                as_function_of_floats(weighted, (*arguments[:i], each, *arguments[i + 1 :]))
            )
        functions, floats = zip(*losses, strict=True)
        with jaxops.options(implementation=implementation):
            total = jax.value_and_grad(lambda xs: sum(map(operator.call, functions, xs)))
            return jax.jit(total)(floats)

    def uneven(results):
        return jax.tree.map(lambda y: y * normal(0, *y.shape), results)

    arguments = arguments_of(case)
    assert_matches(case, of_map("native"), of_map("xla"))


@for_cases(lambda case: any(isinstance(x, jaxops.QuantizedArray) for x in case.shared(0)))
def test_quantised_weights_get_no_gradient(case):
    def loss(*shared):
        return jnp.sum(case.function(*case.rows(0), *shared) ** 2)

    gradient = jax.jit(jax.grad(loss, allow_int=True))(*case.shared(0))
    assert gradient.global_scale is None or not np.any(gradient.global_scale)


@for_cases(lambda case: case.differentiable)
@pytest.mark.slow
def test_gradients_on_an_explicit_mesh_and_in_shard_map(case):
    function = jax.shard_map(
        case.function, in_specs=axes(case, P("rows"), P()), out_specs=P("rows")
    )
    expected = expected_gradient(case)
    mesh = Mesh(DEVICES, "rows", axis_types=(AxisType.Explicit,))
    sharded = placed(case, arguments_of(case), mesh, P("rows"))
    with jax.set_mesh(mesh):
        for each in case, dataclasses.replace(case, function=function):
            assert_matches(case, jax.jit(functools.partial(gradient_at, each))(*sharded), expected)


@for_cases(lambda case: case.differentiable)
def test_checkpoints_keep_the_gradient(case):
    """An outer one recomputes everything but products, and an inner one all of the op."""
    count = len(case.rows(0))
    mapped = jax.vmap(jax.checkpoint(case.function), axes(case, 0, None))
    step = jax.checkpoint(mapped, policy=jax.checkpoint_policies.dots_saveable, prevent_cse=False)

    def scanned(*arguments):
        rows = jax.tree.map(lambda x: x[None, None], arguments[:count])
        return lax.map(lambda rows: step(*rows, *arguments[count:]), rows)

    gradient = functools.partial(gradient_at, dataclasses.replace(case, function=scanned))
    assert_matches(case, jax.jit(gradient)(*arguments_of(case)), expected_gradient(case))


@pytest.mark.skipif(PLATFORM != "cpu", reason="about XLA's CPU layouts")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: jaxops.quantize_nvfp4(x),
        lambda x: jaxops.causal_conv1d(x, jnp.ones((x.shape[-1], 4))),
        lambda x: jaxops.mamba_chunk_scan(
            x.reshape(4, 64, 2, 128),
            jnp.ones((4, 64, 2)),
            -jnp.ones(2),
            *jnp.ones((2, 4, 64, 1, 4)),
        ),
    ],
    ids=["nvfp4", "conv", "scan"],
)
def test_bfloat16_that_gains_an_axis_is_not_copied(function):
    x = normal(0, 4, 64, 256, dtype=jnp.bfloat16)
    assert compiled(function, x).memory_analysis().temp_size_in_bytes < x.nbytes // 2


@for_cases(lambda case: case.state is not None)
@pytest.mark.parametrize("steps", [1, 3])
def test_state_is_updated_in_place(case, steps):
    arguments = arguments_of(case)
    before, after = arguments[: case.state], arguments[case.state + 1 :]

    def run(state, before, after):
        def step(_, state):
            return case.new_state(case.function(*before, state, *after))

        return step(0, state) if steps == 1 else lax.fori_loop(0, steps, step, state)

    state = arguments[case.state]
    program = compiled(run, state, before, after, donate_argnums=0)
    assert_one_local_call(case, program)
    largest = max(jax.tree.leaves(state), key=lambda x: x.nbytes)
    shape = ",".join(map(str, largest.shape))
    assert not re.search(rf"\[{shape}\]\S* copy\(", program.as_text())
    assert program.memory_analysis().temp_size_in_bytes < largest.nbytes // 2
    with jaxops.options(implementation="xla"):
        expected = jax.jit(run)(state, before, after)
    assert_matches(case, program(jax.tree.map(jnp.array, state), before, after), expected)
