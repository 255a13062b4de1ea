"""Handlers called directly, past Python's checks, must refuse what does not fit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import jaxops
from tests.contract.case import all_cases


def handler_calls(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "ffi_call" and "isa" in dict(equation.params["attributes"]):
            yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from handler_calls(inner)


def call_directly(equation, operands, results, /, **changes):
    aliases = {
        operand: result
        for operand, result in equation.params["input_output_aliases"]
        if operands[operand] == results[result]
    }
    kernel = jax.ffi.ffi_call(equation.params["target_name"], results, input_output_aliases=aliases)
    attributes = dict(equation.params["attributes"]) | changes
    with jax.default_device(jax.devices("cpu")[0]):
        arrays = (np.zeros(x.shape, x.dtype) for x in operands)
        return jax.block_until_ready(jax.jit(lambda *xs: kernel(*xs, **attributes))(*arrays))


def types_of(variables):
    return [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in variables]


ONE_FOR_EACH_OP = {case.op: case for case in all_cases()}


@pytest.mark.parametrize("case", ONE_FOR_EACH_OP.values(), ids=ONE_FOR_EACH_OP)
def test_every_buffer_is_checked(case):
    with jaxops.options(implementation="native"):
        program = jax.make_jaxpr(case.function)(*case.rows(0), *case.shared(0))
    calls = handler_calls(program.jaxpr)
    equation = next(call for call in calls if call.params["target_name"] == f"jaxops_{case.op}")
    buffers, count = types_of([*equation.invars, *equation.outvars]), len(equation.invars)
    call_directly(equation, buffers[:count], buffers[count:])
    for i, buffer in enumerate(buffers):
        for wrong in buffer.update(dtype=jnp.complex64), buffer.update(shape=(7, *buffer.shape)):
            changed = [*buffers[:i], wrong, *buffers[i + 1 :]]
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"jaxops {case.op}"):
                call_directly(equation, changed[:count], changed[count:])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"groups": 7}, "groups must divide"),
        ({"eps": "small"}, "eps is missing or mistyped"),
        ({"operands": "x"}, "do not match their names"),
        ({"isa": "mmx"}, "does not run mmx"),
        ({"kernel": "other"}, "no such kernel"),
    ],
)
def test_attributes_are_checked(changes, message):
    program = jax.make_jaxpr(jaxops.rms_norm)(np.ones((2, 8), "f"), np.ones(8, "f"))
    equation = next(handler_calls(program.jaxpr))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call_directly(equation, types_of(equation.invars), types_of(equation.outvars), **changes)
