"""Gives a function the derivatives of another, in forward and in reverse mode."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_Function = TypeVar("_Function", bound=Callable[..., Any])

Arrays = Sequence[Array]
Tangents = Sequence[Array | None]  # None is a zero.
# From a function's own differentiable form, its operands and their tangents: results and theirs.
Rule = Callable[[Callable[..., Any], Arrays, Tangents], Any]


def jvp(function: Callable[..., Any], arrays: Arrays, tangents: Tangents) -> Any:
    """`jax.jvp`, in which an operand with no tangent is a constant: 0 times infinity is NaN."""
    moving = [i for i, tangent in enumerate(tangents) if tangent is not None]
    points, directions = ([xs[i] for i in moving] for xs in (arrays, tangents))
    return jax.jvp(holding(function, arrays, moving), points, directions)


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
        results, changes = rule(differentiable, arrays, given)
        return _mapped_alike(results, arrays), changes

    differentiable.defjvp(differentiated, symbolic_zeros=True)
    return cast(_Function, differentiable)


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
class LinearMap:
    """A map of tangents that brings its own transpose. `custom_vjp` would lose forward mode.

    Attributes:
        push: From the residuals and the tangents, to the results' tangents.
        pull: From the residuals and the results' cotangents, to a cotangent for each tangent.
    """

    push: Callable[[Arrays, Arrays], Arrays]
    pull: Callable[[Arrays, Tangents], Arrays]

    def __call__(self, residuals: Arrays, tangents: Arrays) -> Arrays:
        return _linear_map.bind(*residuals, *tangents, map=self, residuals=len(residuals))

    def __repr__(self) -> str:
        return "LinearMap"


def _pushed(*arrays: Array, map: LinearMap, residuals: int) -> list[Array]:
    return list(map.push(arrays[:residuals], arrays[residuals:]))


def _types(*types: Any, **parameters: Any) -> list[Any]:
    return jax.make_jaxpr(lambda *arrays: _pushed(*arrays, **parameters))(*types).out_avals


def _differentiated(arrays: Arrays, tangents: Sequence[Any], **parameters: Any) -> Any:
    return jvp(lambda *arrays: _pushed(*arrays, **parameters), arrays, _nonzero(tangents))


def _nonzero(tangents: Sequence[Any]) -> Tangents:
    return [None if type(tangent) is ad.Zero else tangent for tangent in tangents]


def _transposed(cotangents: Sequence[Any], *arrays: Any, map: LinearMap, residuals: int) -> Any:
    given = _nonzero(cotangents)
    if all(cotangent is None for cotangent in given):
        return [None] * len(arrays)
    pairs = zip(arrays[residuals:], map.pull(arrays[:residuals], given), strict=True)
    return [None] * residuals + [x if ad.is_undefined_primal(of) else None for of, x in pairs]


def _mapped(_: Any, arrays: Arrays, axes: Sequence[int | None], **parameters: Any) -> Any:
    single, count = parameters["map"], parameters["residuals"]
    if all(axis is None for axis in axes):
        results = single(arrays[:count], arrays[count:])
        return results, [None] * len(results)
    pairs = zip(arrays, axes, strict=True)
    arrays = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    firsts = tuple(None if axis is None else 0 for axis in axes)

    def push(residuals: Arrays, tangents: Arrays) -> Arrays:
        each = jax.vmap(single.push, (firsts[:count], firsts[count:]))
        return each(tuple(residuals), tuple(tangents))

    def pull(residuals: Arrays, cotangents: Tangents) -> Arrays:
        each = jax.vmap(single.pull, (firsts[:count], 0))(tuple(residuals), cotangents)
        return [x if axis == 0 else x.sum(0) for x, axis in zip(each, firsts[count:], strict=True)]

    results = LinearMap(push, pull)(arrays[:count], arrays[count:])
    return results, [0] * len(results)


_linear_map = Primitive("jaxops_linear_map")
_linear_map.multiple_results = True
_linear_map.def_impl(_pushed)
_linear_map.def_abstract_eval(_types)
mlir.register_lowering(_linear_map, mlir.lower_fun(_pushed))
ad.primitive_jvps[_linear_map] = _differentiated
ad.primitive_transposes[_linear_map] = _transposed
batching.fancy_primitive_batchers[_linear_map] = _mapped
