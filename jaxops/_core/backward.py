"""An op's backward kernel, which runs as an op of its own and so maps and shards like any other.

For `name` it is `name_backward`. It takes the same operands and attributes, the results that it
reads as `result0`, ..., and the nonzero cotangents as `cotangent0`, .... It gives a gradient for
each operand that the attribute `wanted` lists. Every result has the rows, so an operand that rows
share gets a term from each, and those are summed here.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxops._core import checks, derivatives
from jaxops._core.derivatives import Arrays, Tangents
from jaxops._core.dispatch import Call, Cores, Kernel, Substitute
from jaxops._core.op import Op, public, run
from jaxops._core.sharding import Function
from jaxops._core.signature import Operand, Shape

_RESULT, _COTANGENT = "result", "cotangent"


@dataclasses.dataclass(frozen=True)
class Backward:
    """What an op's backward kernel does. Wherever it cannot run, the reference is transposed.

    Attributes:
        operands: Those whose gradients it gives, as "x dt". The reference gives the others'.
        reads: The results that it needs, by number.
        misfit: From the reference's arguments, why it cannot run this call, or None.
        keeping: From the attributes, those to change so that the op gives all that it `reads`.
        is_linear: The op is linear in `operands`, so these are not kept, nor given to the kernel.
    """

    operands: str
    reads: tuple[int, ...] = ()
    misfit: Callable[..., str | None] = lambda **_: None
    keeping: Callable[..., Mapping[str, Any]] = lambda **_: {}
    is_linear: bool = False

    def rule(self, call: Call, reference: Function) -> derivatives.Rule:
        own = {
            i for i, operand in enumerate(call.operands) if operand.name in self.operands.split()
        }
        attributes = dict(call.attributes)
        attributes |= self.keeping(**attributes)
        keeping = dataclasses.replace(call, attributes=tuple(attributes.items()))
        pull = functools.partial(_pull, keeping)

        def differentiated(function: Function, arrays: Arrays, tangents: Tangents) -> Any:
            moving = [i for i, tangent in enumerate(tangents) if tangent is not None and i in own]
            others = [None if i in own else tangent for i, tangent in enumerate(tangents)]
            results = _run(keeping, *arrays) if moving and keeping != call else function(*arrays)
            terms = []
            if moving:
                is_dropped = [self.is_linear and i in own for i in range(len(arrays))]
                kept = [jnp.zeros_like(x) if is_dropped[i] else x for i, x in enumerate(arrays)]
                of_own = [tangent if i in own else None for i, tangent in enumerate(tangents)]
                read = (results[i] for i in self.reads)
                terms.append(derivatives.pushed(public(reference), pull, kept, of_own, *read))
            if not moving or any(tangent is not None for tangent in others):
                terms.append(derivatives.jvp(reference, arrays, others)[1])
            changes = tuple(
                functools.reduce(operator.add, each) for each in zip(*terms, strict=True)
            )
            return results[: len(changes)], changes

        return differentiated


def _run(call: Call, *arrays: Array) -> tuple[Array, ...]:
    return derivatives.sealed(functools.partial(run, call))(*arrays)


@public  # Rules call it after the public function has returned.
def _pull(call: Call, moving: Sequence[int], residuals: Arrays, cotangents: Tangents) -> Arrays:
    count = len(call.operands)
    terms = _gradients_of_rows(call, residuals[:count], residuals[count:], cotangents, moving)
    return [_summed(each, residuals[i]) for i, each in zip(moving, terms, strict=True)]


def _gradients_of_rows(
    call: Call, arrays: Arrays, results: Arrays, cotangents: Tangents, moving: Sequence[int]
) -> Arrays:
    assert call.op.backward
    named = {operand.name: x for operand, x in zip(call.operands, arrays, strict=True)}
    named |= {f"{_RESULT}{i}": y for i, y in zip(call.op.backward.reads, results, strict=True)}
    named |= {f"{_COTANGENT}{i}": y for i, y in enumerate(cotangents) if y is not None}
    wanted = tuple(call.operands[i].name for i in moving)
    op = _backward_op(call.op, tuple(named), wanted)
    backward = dataclasses.replace(
        call,
        op=op,
        operands=tuple(op.operands[name] for name in named),
        attributes=(*call.attributes, ("wanted", ",".join(wanted))),
        insists=False,
    )
    return _run(backward, *named.values())


def _summed(terms: Array, operand: Array) -> Array:
    if terms.shape == operand.shape:
        return terms.astype(operand.dtype)
    shape = (1,) * (terms.ndim - operand.ndim) + operand.shape
    shared = tuple(axis for axis, size in enumerate(shape) if size != terms.shape[axis])
    total = terms.sum(shared, keepdims=True).astype(operand.dtype)
    return lax.squeeze(total, range(terms.ndim - operand.ndim))


class _BackwardOp(Op):
    forward: Op

    def result_types(self, call: Call, arrays: Arrays, reference: Function) -> Cores:
        arguments, rows = call.arguments(arrays), call.operands[0].leading_shape(arrays[0])
        wanted = ((self.operands[name], arguments[name]) for name in arguments["wanted"].split(","))
        return tuple(
            jax.ShapeDtypeStruct(x.shape[x.ndim - len(of.core) :], _dtype_of_terms(of, x, rows))
            for of, x in wanted
        )

    def kernel(self, platform: str) -> Kernel:
        """A substitute, such as cuDNN, is transposed wherever the forward pass would choose it."""
        kernel, backward = self.forward.kernel(platform), self.forward.backward
        assert backward
        substitutes = {
            name: Substitute(
                _transposed(self.forward, each.differentiable or each.function),
                _as_forward(each.misfit),
            )
            for name, each in kernel.substitutes.items()
        }
        kind = kernel.kind and _as_forward(kernel.kind)
        return Kernel(_as_forward(backward.misfit), kind, substitutes, adapt=kernel.adapt)


@functools.cache
def _backward_op(op: Op, present: tuple[str, ...], wanted: tuple[str, ...]) -> Op:
    assert op.backward
    entries = [f"{x.name}: {x.leading} {' '.join(x.core)}" for x in op.operands.values()]
    for i, core in enumerate(op.cores_of_results(present)):
        entries += [f"{name}{i}: ... {' '.join(core)}" for name in (_RESULT, _COTANGENT)]
    gradients = (" ".join(op.operands[name].core) for name in wanted)
    backward = _BackwardOp(
        f"{op.name}_backward",
        f"{', '.join(entries)} -> {', '.join(gradients)}",
        _transposed(op, op.reference),
        split=" ".join(op.split),
        expanded=op.expanded,
        public_name=op.public_name,
        forward=op,
    )
    backward.unread = wanted if op.backward.is_linear else ()
    return backward


def _forward_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    added = (_RESULT, _COTANGENT, "wanted")
    return {name: x for name, x in arguments.items() if name.rstrip("0123456789") not in added}


def _as_forward(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda **arguments: function(**_forward_arguments(arguments))


def _transposed(op: Op, function: Callable[..., Any]) -> Callable[..., tuple[Array, ...]]:
    """The backward op in plain JAX, from a `function` that takes the arguments of `op`."""

    def gradients(wanted: str, **arguments: Any) -> tuple[Array, ...]:
        given, names = _forward_arguments(arguments), wanted.split(",")

        def results(*values: Array) -> list[Array]:
            return jax.tree.leaves(function(**given | dict(zip(names, values, strict=True))))

        primals, pull = jax.vjp(results, *(given[name] for name in names))
        cotangents = [arguments[f"{_COTANGENT}{i}"] for i in range(len(primals))]
        pairs = zip(primals, cotangents, strict=True)
        totals = pull([jnp.zeros_like(y) if change is None else change for y, change in pairs])
        first = next(iter(op.operands.values()))
        rows = first.leading_shape(given[first.name])
        return tuple(
            _in_first_row(x, op.operands[name], rows) for name, x in zip(names, totals, strict=True)
        )

    return gradients


def _dtype_of_terms(operand: Operand, x: Array, rows: Shape) -> DTypeLike:
    is_shared = not operand.leading or operand.leading_shape(x) != rows
    return checks.sum_dtype(x) if is_shared else x.dtype


def _in_first_row(total: Array, operand: Operand, rows: Shape) -> Array:
    """Terms for the rows, of which only the sum is known, and only the sum matters."""
    total = total.astype(_dtype_of_terms(operand, total, rows))
    if operand.leading_shape(total) == rows:
        return total
    total = lax.expand_dims(total, range(len(rows) - len(operand.leading_shape(total))))
    widths = [(0, size - own, 0) for size, own in zip(rows, total.shape, strict=False)]
    return lax.pad(total, jnp.zeros((), total.dtype), widths + [(0, 0, 0)] * len(operand.core))
