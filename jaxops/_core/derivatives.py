"""Gives a function the derivatives of another, in forward and in reverse mode."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

_Function = TypeVar("_Function", bound=Callable[..., Any])

Arrays = Sequence[Array]
Tangents = Sequence[Array | None]  # None is a zero.
# From a function's own differentiable form, its operands and their tangents: results and theirs.
Rule = Callable[[Callable[..., Any], Arrays, Tangents], Any]
# From which operands move, the operands and what else was kept, and the results' cotangents: the
# cotangent of each operand that moves.
Pull = Callable[[Sequence[int], Arrays, Tangents], Arrays]


def jvp(function: Callable[..., Any], arrays: Arrays, tangents: Tangents) -> Any:
    """`jax.jvp`, in which an operand with no tangent is a constant: 0 times infinity is NaN."""
    moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
    points, directions = ([xs[i] for i in moving] for xs in (arrays, tangents))
    return jax.jvp(holding(function, arrays, moving), points, directions)


def pushed(
    function: Callable[..., Any], pull: Pull, arrays: Arrays, tangents: Tangents, *kept: Array
) -> Any:
    """The tangents of `function`'s results. To transpose them, JAX calls `pull`."""
    moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
    count = len(arrays)

    def push(residuals: Arrays, given: Arrays) -> Any:
        moved = dict(zip(moving, given, strict=True))
        return jvp(function, residuals[:count], [*map(moved.get, range(count))])[1]

    given = [tangent for tangent in tangents if tangent is not None]
    return _LinearMap(push, functools.partial(pull, moving))([*arrays, *kept], given)


def holding(function: Callable[..., Any], arrays: Arrays, moving: Sequence[int]) -> Any:
    """`function` of only the `moving` operands, with the others held at `arrays`."""

    def of_moving(*values: Array) -> Any:
        moved = dict(zip(moving, values, strict=True))
        return function(*(moved.get(i, x) for i, x in enumerate(arrays)))

    return of_moving


def differentiable_like(function: _Function, reference: _Function) -> _Function:
    """`function`, for which `reference` stands in wherever it is differentiated."""
    return with_rule(function, lambda _, arrays, tangents: jvp(reference, arrays, tangents))


def with_rule(function: _Function, rule: Rule) -> _Function:
    differentiable = jax.custom_jvp(lambda *arrays: _mapped_alike(function(*arrays), arrays))

    def differentiated(arrays: Arrays, tangents: Sequence[Any]) -> Any:
        given = [None if type(tangent) is SymbolicZero else tangent for tangent in tangents]
        results, changes = rule(sealed(differentiable), arrays, given)
        return _mapped_alike(results, arrays), changes

    differentiable.defjvp(differentiated, symbolic_zeros=True)
    return cast(_Function, differentiable)


def sealed(function: _Function) -> _Function:
    """`function` as one primitive, for use in a derivative that may be differentiated again.

    While JAX moves a loop's constant work out of it, it drops any `custom_jvp` that it can see.
    """

    def call(*arrays: Array) -> Any:
        return _LinearMap(lambda arrays, _: function(*arrays), lambda *_: [])(arrays, [])

    return cast(_Function, call)


def _mapped_alike(results: Any, arrays: Arrays) -> Any:
    """The same results, all of which `vmap` maps on their first axis if it maps any of `arrays`.

    JAX takes it on trust that a function and its derivative are mapped alike, and else mixes up
    their axes without a word.
    """
    tracers = [lax.stop_gradient(x) for x in arrays if isinstance(x, jax.core.Tracer)]
    if not tracers:
        return results
    always = _true_for_each(*tracers)

    def mapped(y: Array) -> Array:
        # Beside a scalar, `select` would want its flag sharded as the mapped axis is.
        return lax.select(always, y, y) if y.ndim else mapped(y[None])[0]

    return jax.tree.map(mapped, results)


@custom_vmap
def _true_for_each(*arrays: Array) -> Array:
    return jnp.ones((), bool)


@_true_for_each.def_vmap
def _(size: int, mapped: Sequence[bool], *arrays: Array) -> tuple[Array, bool]:
    return jnp.broadcast_to(_true_for_each(*arrays), (size,)), True


@dataclasses.dataclass(frozen=True, eq=False)
class _LinearMap:
    """A map of tangents that brings its own transpose. `custom_vjp` would lose forward mode.

    Attributes:
        push: From the residuals and the tangents, to the results' tangents.
        pull: From the residuals and the results' cotangents, to a cotangent for each tangent.
    """

    push: Callable[[Arrays, Arrays], Any]
    pull: Callable[[Arrays, Tangents], Arrays]

    def __call__(self, residuals: Arrays, tangents: Arrays) -> Any:
        jaxpr, results = jax.make_jaxpr(self.push, return_shape=True)(residuals, tangents)
        parameters = {"push": jaxpr, "pull": self.pull, "residuals": len(residuals)}
        leaves = _linear_map.bind(*residuals, *tangents, **parameters)
        return jax.tree.unflatten(jax.tree.structure(results), leaves)


def _evaluated(*arrays: Array, push: ClosedJaxpr, **_: Any) -> list[Array]:
    return jaxpr_as_fun(push)(*arrays)


def _differentiated(arrays: Arrays, tangents: Sequence[Any], push: ClosedJaxpr, **_: Any) -> Any:
    return jvp(jaxpr_as_fun(push), arrays, _nonzero(tangents))


def _nonzero(tangents: Sequence[Any]) -> Tangents:
    return [None if type(tangent) is ad.Zero else tangent for tangent in tangents]


def _transposed(
    cotangents: Sequence[Any], *arrays: Any, pull: Any, residuals: int, **_: Any
) -> Any:
    given = _nonzero(cotangents)
    if all(cotangent is None for cotangent in given):
        return [None] * len(arrays)
    pairs = zip(arrays[residuals:], pull(arrays[:residuals], given), strict=True)
    return [None] * residuals + [x if ad.is_undefined_primal(of) else None for of, x in pairs]


def _mapped(
    _: Any, arrays: Arrays, axes: Sequence[int | None], push: ClosedJaxpr, pull: Any, residuals: int
) -> Any:
    if all(axis is None for axis in axes):
        results = _linear_map.bind(*arrays, push=push, pull=pull, residuals=residuals)
        return results, [None] * len(results)
    pairs = zip(arrays, axes, strict=True)
    arrays = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    firsts = tuple(None if axis is None else 0 for axis in axes)

    def push_each(kept: Arrays, tangents: Arrays) -> Arrays:
        return jax.vmap(jaxpr_as_fun(push), firsts)(*kept, *tangents)

    def pull_each(kept: Arrays, cotangents: Tangents) -> Arrays:
        each = jax.vmap(pull, (firsts[:residuals], 0))(tuple(kept), cotangents)
        pairs = zip(each, firsts[residuals:], strict=True)
        return [x if axis == 0 else x.sum(0) for x, axis in pairs]

    results = _LinearMap(push_each, pull_each)(arrays[:residuals], arrays[residuals:])
    return results, [0] * len(results)


_linear_map = Primitive("jaxops_linear_map")
_linear_map.multiple_results = True
_linear_map.def_impl(_evaluated)
_linear_map.def_abstract_eval(lambda *_, push, **__: push.out_avals)
mlir.register_lowering(_linear_map, mlir.lower_fun(_evaluated))
ad.primitive_jvps[_linear_map] = _differentiated
ad.primitive_transposes[_linear_map] = _transposed
batching.fancy_primitive_batchers[_linear_map] = _mapped
