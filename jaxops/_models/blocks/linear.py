"""Linear maps, and the steps that run inside their products."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

import jaxops
from jaxops._models.parameters import Dimension, Parameter, Split, runs
from jaxops._models.pytrees import pytree

Activation = str | Callable[[Array], Array]  # A name that `fused_linear` knows, or any function.


def activated(x: Array, function: Callable[[Array], Array], gated: bool) -> Array:
    """A `gated` x is a gate and then the values."""
    gate, *values = jnp.split(x, 1 + gated, axis=-1)
    return function(gate) * values[0] if gated else function(gate)


@pytree
class Adapted:
    """The matrix `base + b @ a`, which is never formed."""

    base: Any
    a: Array
    b: Array


def product(x: Array, matrix: Any, bias: Array | None = None, **steps: Any) -> Array:
    """`fused_linear`, for an `Adapted` matrix too. Where its b is zero, no bit changes."""
    if not isinstance(matrix, Adapted):
        return jaxops.fused_linear(x, matrix, bias, **steps)
    y = jaxops.fused_linear(x, matrix.base, bias, **steps)
    steps.pop("residual", None)
    low = jaxops.fused_linear(x, matrix.a, **steps)
    return jaxops.fused_linear(low, matrix.b, residual=y, where=steps.get("where"))


@pytree
class Linear:
    """Maps of one input, with their outputs side by side. Until they are read, `Parameter`s.

    Attributes:
        matrices: Maps that are stored in one type are stacked into one, which is one kernel call.
    """

    matrices: Any
    bias: Any

    @classmethod
    def declare(
        cls,
        name: str,
        rows: Dimension | Mapping[str, Dimension],
        columns: Dimension,
        *,
        bias: bool = False,
        experts: tuple[Split, ...] = (),
    ) -> "Linear":
        """`rows` may be those of several maps, by their names."""
        parts = rows if isinstance(rows, Mapping) else {}
        height = sum(map(runs, rows.values()), ()) if isinstance(rows, Mapping) else rows

        def declared(suffix: str, kind: Any, *last: Dimension) -> Parameter:
            each = (Parameter(x + suffix, (*experts, n, *last), kind) for x, n in parts.items())
            return Parameter(name + suffix, (*experts, height, *last), kind, tuple(each))

        matrix = declared(".weight", "matrix", columns)
        return cls(matrix if parts else (matrix,), declared(".bias", "floats") if bias else None)

    def __call__(
        self, x: Array, activation: Activation | None = None, gated: bool = False, **steps: Any
    ) -> Array:
        """`steps` are the other keywords of `fused_linear`."""
        if isinstance(activation, str):
            steps |= {"activation": activation, "gated": gated}
        elif activation:
            x = activated(x, activation, gated)
        if len(self.matrices) == 1:
            return product(x, self.matrices[0], self.bias, **steps)
        y = jnp.concatenate([product(x, part, **steps) for part in self.matrices], -1)
        return y if self.bias is None else y + self.bias

    def of_experts(self, x: Array, experts: Array) -> Array:
        """Zeros where a number names no expert."""
        y = jnp.concatenate([jaxops.expert_linear(x, w, experts) for w in self.matrices], -1)
        return y if self.bias is None else y + jaxops.embed(self.bias, experts)
