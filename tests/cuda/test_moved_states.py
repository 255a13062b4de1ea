"""XLA's GPU compiler may give a state's operand and its result different addresses."""

import jax
import pytest

from jaxops._core.op import Op
from tests.contract.case import all_cases
from tests.cuda import emulation
from tests.support import assert_same_bits, compiled, kernels_in

IN_PLACE = {name for name, op in Op.declared.items() if op.aliases and "cuda" in op.kernels}
CASES = [case for case in all_cases() if case.op in IN_PLACE]


def test_every_in_place_kernel_has_a_case():
    assert {case.op for case in CASES} == IN_PLACE != set()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_result_is_the_same_and_the_operand_is_not_written(kernel, case):
    arguments = *case.rows(0), *case.shared(0)
    program = compiled(case.function, *arguments)
    assert case.op in kernels_in(program)
    expected = jax.block_until_ready(program(*arguments))
    with emulation.moved_states():
        jax.tree.map(assert_same_bits, program(*arguments), expected)
