"""An adapter's products. Each has one very short side, where XLA is several times slower."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxops
from jaxops._core import derivatives
from jaxops._core.derivatives import Arrays, Tangents


def times(left: Array, right: Array) -> Array:
    """`left @ right`, which is what the backward kernel of `linear` computes."""
    zeros = jnp.zeros_like(left, shape=(*left.shape[:-1], right.shape[1]))
    return jax.vjp(lambda x: jaxops.linear(x, right), zeros)[1](left)[0]


def change(x: Array, a: Array, b: Array) -> Array:
    """`x @ a.T @ b.T`, with every product of its backward pass on a kernel."""

    def plainly(x: Array, a: Array, b: Array) -> Array:
        return jaxops.linear(jaxops.linear(x, a), b)

    def pull(moving: Sequence[int], arrays: Arrays, cotangents: Any) -> Arrays:
        (x, a, b), (dy,) = arrays, cotangents
        low, d_low = jaxops.linear(x, a), jaxops.linear(dy, b.T)
        each = times(d_low, a), times(d_low.T, x), times(low.T, dy).T
        return [each[i].astype(arrays[i].dtype) for i in moving]

    def rule(own: Any, arrays: Arrays, tangents: Tangents) -> Any:
        return own(*arrays), derivatives.pushed(plainly, pull, arrays, tangents)

    y = derivatives.with_rule(plainly, rule)(lax.collapse(x, 0, -1), a, b)
    return y.reshape(*x.shape[:-1], len(b))
