"""`jax.checkpoint`, in a form that lasts: XLA's CPU compiler merges that one's two computations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxops._core import derivatives
from jaxops._core.derivatives import Arrays, Tangents
from jaxops._core.op import public


def recomputed(function: Callable[..., Any], x: Array, *others: Any) -> Any:
    """`function(x, *others)`, a pytree of floats. A backward pass keeps only the arguments."""
    leaves, structure = jax.tree.flatten((x, *others))
    results = jax.tree.structure(jax.eval_shape(function, x, *others))

    @public
    def flat(*arrays: Array) -> list[Array]:
        return jax.tree.leaves(function(*jax.tree.unflatten(structure, arrays)))

    def rule(own: Callable[..., Any], arrays: Arrays, tangents: Tangents) -> Any:
        moving = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}

        def push(arrays: Arrays, given: Arrays) -> Arrays:
            placed = dict(zip(moving, given, strict=True))
            return derivatives.jvp(flat, arrays, [placed.get(i) for i in range(len(arrays))])[1]

        @jax.jit
        def backward(arrays: Arrays, cotangents: dict[int, Array]) -> Arrays:
            def used(*arrays: Array) -> dict[int, Array]:
                return {i: y for i, y in enumerate(flat(*arrays)) if i in cotangents}

            of_moving = derivatives.holding(used, arrays, list(moving))
            return jax.vjp(of_moving, *(arrays[i] for i in moving))[1](cotangents)

        def pull(arrays: Arrays, cotangents: Tangents) -> Arrays:
            return _apart(
                backward, arrays, {i: y for i, y in enumerate(cotangents) if y is not None}
            )

        return own(*arrays), derivatives.LinearMap(push, pull)(arrays, list(moving.values()))

    return jax.tree.unflatten(results, derivatives.with_rule(flat, rule)(*leaves))


def _apart(function: Callable[..., Any], arrays: Arrays, *others: Any) -> Any:
    """A call that XLA neither merges with others nor starts before it has every argument.

    On a CPU that takes a branch. It also has XLA finish the weights' gradients, which it would put
    off to the end along with all that they need.
    """

    def in_branch(*arguments: Any) -> Any:
        def never(*arguments: Any) -> Any:
            return jax.tree.map(jnp.zeros_like, function(*arguments))

        return lax.cond(
            _unseen_true(lax.stop_gradient(arguments[0][0])), function, never, *arguments
        )

    def behind_barrier(*arguments: Any) -> Any:
        return function(*lax.optimization_barrier(arguments))

    return lax.platform_dependent(arrays, *others, cpu=in_branch, default=behind_barrier)


@custom_vmap
def _unseen_true(x: Array) -> Array:
    entry = x[(0,) * x.ndim]
    return ~(entry + 1 < entry)


# Mapped, the condition would make `vmap` copy the weights for each row.
_unseen_true.def_vmap(lambda size, mapped, x: (_unseen_true(x), False))
