"""Two ways to keep a backward pass from holding what a function computes on its way."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxops._core import derivatives
from jaxops._core.derivatives import Arrays, Tangents
from jaxops._core.op import public
from jaxops._models.parallel import Shards


def recomputed(function: Callable[..., Any], x: Array, *others: Any) -> Any:
    """`function(x, *others)`, a pytree of floats. A backward pass keeps only the arguments.

    `jax.checkpoint` would not do: outside a loop, XLA's CPU compiler merges its two computations.
    """
    flat, leaves = _of_leaves(function, x, *others)
    results = jax.tree.structure(jax.eval_shape(function, x, *others))

    def pull(moving: Sequence[int], arrays: Arrays, cotangents: Tangents) -> Arrays:
        @jax.jit
        def backward(arrays: Arrays, cotangents: dict[int, Array]) -> Arrays:
            def used(*arrays: Array) -> dict[int, Array]:
                return {i: y for i, y in enumerate(flat(*arrays)) if i in cotangents}

            of_moving = derivatives.holding(used, arrays, moving)
            return jax.vjp(of_moving, *(arrays[i] for i in moving))[1](cotangents)

        return _apart(backward, arrays, {i: y for i, y in enumerate(cotangents) if y is not None})

    def rule(own: Callable[..., Any], arrays: Arrays, tangents: Tangents) -> Any:
        return own(*arrays), derivatives.pushed(flat, pull, arrays, tangents)

    return jax.tree.unflatten(results, derivatives.with_rule(flat, rule)(*leaves))


def by_rows(function: Callable[..., Any], shards: Shards, x: Array, *others: Any) -> list[Array]:
    """`function(x, *others)`: arrays of a number for each row of `x`, from that row alone.

    If only `x` moves, the forward pass works out each number's gradient, and nothing runs again.
    """
    flat, leaves = _of_leaves(function, x, *others)

    @public
    def rule(own: Callable[..., Any], arrays: Arrays, tangents: Any) -> Any:
        if any(tangent is not None for tangent in tangents[1:]):
            return derivatives.jvp(jax.checkpoint(flat), arrays, tangents)

        def change(index: int) -> tuple[Array, Array]:
            y, pull = jax.vjp(lambda x: flat(x, *arrays[1:])[index], arrays[0])
            # Each device has its own term of the gradient, from the cotangents of them all.
            gradient = shards.sum(pull(jnp.ones_like(y))[0]) / shards.count
            return y, jnp.sum(gradient * tangents[0], axis=1)

        values, changes = zip(*map(change, range(len(jax.eval_shape(flat, *arrays)))), strict=True)
        return list(values), list(changes)

    return derivatives.with_rule(flat, rule)(*leaves)


def _of_leaves(function: Callable[..., Any], *arguments: Any) -> tuple[Callable[..., Any], Arrays]:
    leaves, structure = jax.tree.flatten(arguments)

    @public  # Rules call it after the public function has returned.
    def flat(*arrays: Array) -> list[Array]:
        return jax.tree.leaves(function(*jax.tree.unflatten(structure, arrays)))

    return flat, leaves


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
