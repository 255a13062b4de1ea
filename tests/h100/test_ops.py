"""Every op that has a CUDA kernel, as XLA compiles it for an H100."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxops
from tests.contract.case import all_cases
from tests.h100.compiler import compiled, kernels
from tests.ops.attention_oracle import attend_between_appends

CASES = [case for case in all_cases() if case.op in kernels()]
STATEFUL = [case for case in CASES if case.state is not None]
Shape = jax.ShapeDtypeStruct


def for_each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def arguments_of(case):
    return *case.rows(0), *case.shared(0)


def expected_kernels(case, implementation):
    return sorted([case.op, *case.helpers]) if implementation == "native" else []


def as_update(case):
    """`update(state, others)`, which gives the new state, and its two arguments."""
    arguments = arguments_of(case)

    def update(state, others):
        return case.new_state(case.function(*others[0], state, *others[1]))

    return update, arguments[case.state], (arguments[: case.state], arguments[case.state + 1 :])


def nbytes(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def largest(tree):
    return max(jax.tree.leaves(tree), key=nbytes)


def test_every_kernel_has_a_case():
    assert {case.op for case in CASES} == kernels() - {"self_test"}


@for_each(CASES)
def test_it_compiles_and_a_graph_captures_the_kernel(case, implementation):
    program = compiled(case.function, *arguments_of(case))
    assert program.kernels == expected_kernels(case, implementation)
    if implementation == "native":
        assert program.outside_graphs == []


@for_each(STATEFUL)
def test_a_donated_state_is_updated_in_place(case, implementation):
    update, state, others = as_update(case)

    def run(state, others):
        return lax.fori_loop(0, 3, lambda _, state: update(state, others), state)

    program = compiled(run, state, others, donate_argnums=0)
    assert program.kernels == expected_kernels(case, implementation)
    assert program.aliased_bytes == nbytes(state)
    # Plain JAX shifts a convolution's past tokens, which it cannot do in place.
    shifts = implementation == "xla" and "conv" in case.op
    assert len(program.copies(largest(state))) <= shifts


def row(pool, i):
    return jax.tree.map(lambda x: x[i], pool)


def read_a_row(update, pool, others):
    return pool, update(row(pool, 1), others)


def replace_a_row(update, pool, others, i=1):
    return jax.tree.map(lambda x, y: x.at[i].set(y), pool, update(row(pool, i), others))


def replace_each_row(update, pool, others):
    return lax.fori_loop(0, 3, lambda i, pool: replace_a_row(update, pool, others, i), pool)


def scan_the_rows(update, pool, others):
    return lax.map(lambda state: update(state, others), pool)


@for_each(STATEFUL)
@pytest.mark.parametrize(
    ("implementation", "use"),
    [("native", use) for use in (read_a_row, replace_a_row, replace_each_row, scan_the_rows)]
    + [("xla", replace_a_row)],
    indirect=["implementation"],
)
def test_a_state_may_be_a_slice(case, implementation, use):
    """XLA may then put its operand and its result apart, and the handler copies that slice."""
    update, state, others = as_update(case)
    pool = jax.tree.map(lambda x: Shape((3, *x.shape), x.dtype), state)
    program = compiled(lambda *inputs: use(update, *inputs), pool, others, donate_argnums=0)
    assert program.kernels == expected_kernels(case, implementation)
    assert program.aliased_bytes == nbytes(pool)
    # A scan stacks its results in a buffer of their own, with or without jaxops.
    assert use is scan_the_rows or program.copies(largest(pool)) == []


def test_penalties_do_not_copy_the_logits():
    def penalised(logits, history):
        return jaxops.apply_penalties(logits, history, repetition=1.1)

    logits = Shape((2, 999), jnp.float32)
    program = compiled(penalised, logits, Shape((2, 9), jnp.int32), donate_argnums=0)
    assert program.copies(logits) == []
    assert program.temporary_bytes <= nbytes(logits)  # The counts.


def cache(batch, capacity, dtype):
    return jax.eval_shape(lambda: jaxops.KVCache.create(batch, capacity, 8, 128, dtype=dtype))


@pytest.mark.parametrize(("batch", "capacity"), [(1, 2**15), (3, 2**12), (1, 2**18)])
def test_an_int8_cache_is_not_copied_when_a_loop_reads_it(implementation, batch, capacity):
    held = cache(batch, capacity, jnp.int8)
    query, key = (Shape((batch, 1, heads, 128), jnp.float32) for heads in (16, 8))
    program = compiled(attend_between_appends, held, query, key, donate_argnums=0)
    assert program.copies(held._key) == program.copies(held._key_scale) == []


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.int8])
def test_plain_decoding_is_one_graph_and_widens_no_cache(dtype):
    held = cache(2, 8192, dtype)
    with jaxops.options(implementation="xla"):
        program = compiled(jaxops.attention, Shape((2, 1, 32, 128), jnp.bfloat16), held)
    assert program.outside_graphs == []
    assert program.temporary_bytes < 3 * held._value.size  # The values, in 16 bits, and scores.


def test_plain_decoding_leaves_the_graph_to_skip_tiles_of_a_huge_cache():
    query, held = Shape((1, 1, 32, 128), jnp.bfloat16), cache(1, 2**17, jnp.bfloat16)
    with jaxops.options(implementation="xla"):
        program = compiled(jaxops.attention, query, held)
    assert " conditional(" in program.hlo and "While" in program.outside_graphs


@pytest.mark.parametrize(("dtype", "tokens"), [(jnp.bfloat16, 4), (jnp.int8, 512)])
def test_a_pool_is_neither_copied_nor_transposed(implementation, dtype, tokens):
    def steps(pool, query, *layout):
        def step(_, carry):
            pool, query = carry
            pool = pool.write(query[:, :8], query[:, -8:], *layout)
            return pool, jaxops.paged_attention(query, pool, *layout)

        return lax.fori_loop(0, 3, step, (pool.copy_pages(layout[1], layout[1] + 1), query))

    pool = jax.eval_shape(lambda: jaxops.PagedKVCache.create(2**18, 16, 8, 128, dtype=dtype))
    layout = (Shape(shape, jnp.int32) for shape in [(4, 256), (4,), (5,)])
    query = Shape((tokens, 32, 128), jnp.bfloat16)
    program = compiled(steps, pool, query, *layout, donate_argnums=0)
    assert program.aliased_bytes == nbytes(pool)
    assert not any(map(program.copies, jax.tree.leaves(pool)))
    assert program.temporary_bytes < nbytes(pool._key) / 8


def test_a_step_on_an_int8_pool_is_one_graph():
    def step(pool, query, *layout):
        pool = pool.write(query, query, *layout)
        return pool, jaxops.paged_attention(query, pool, *layout)

    pool = jax.eval_shape(lambda: jaxops.PagedKVCache.create(999, 16, 8, 128, dtype=jnp.int8))
    layout = (Shape(shape, jnp.int32) for shape in [(64, 256), (64,), (65,)])
    with jaxops.options(implementation="native"):
        program = compiled(step, pool, Shape((99, 8, 128), jnp.bfloat16), *layout, donate_argnums=0)
    assert program.outside_graphs == []


def test_take_moves_tokens_in_place():
    held = cache(4, 2**15, jnp.int8)
    program = compiled(jaxops.KVCache.take, held, Shape((4,), jnp.int32), donate_argnums=0)
    assert program.copies(held._key) == [] and program.temporary_bytes < nbytes(held._key) / 8
