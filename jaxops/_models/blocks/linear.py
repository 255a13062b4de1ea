"""Linear maps, and the steps that run inside their products."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from jaxops._core import derivatives
from jaxops._core.op import public
from jaxops._models.blocks import low_rank
from jaxops._models.parameters import Dimension, Parameter, Split, runs
from jaxops._models.pytrees import pytree

Activation = str | Callable[[Array], Array]  # A name that `fused_linear` knows, or any function.
FUNCTIONS: dict[str, Callable[[Array], Array]] = {  # For where no kernel fuses them.
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}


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
        # That error is about float16's rounding of the weights, and far below that of x to int8.
        return jaxops.fused_linear(x, matrix, bias, exact_gradient=False, **steps)
    if (norm := steps.pop("norm", None)) is not None:
        x = jaxops.rms_norm(x, norm, eps=steps["eps"])
    residual, activation = steps.pop("residual", None), steps.pop("activation", None)
    gated, where = steps.pop("gated", False), steps.pop("where", None)
    leaves, structure = jax.tree.flatten((x, matrix, bias, residual, where))

    @public
    def fused(*leaves: Array) -> Array:
        x, matrix, bias, residual, where = jax.tree.unflatten(structure, leaves)
        how = steps | {"where": where, "activation": activation, "gated": gated}
        low = low_rank.times(jaxops.fused_linear(x, matrix.a, **how), matrix.b.T)
        residual = low if residual is None else residual + low
        return product(x, matrix.base, bias, residual=residual, **how)

    @public
    def apart(*leaves: Array) -> Array:
        """For derivatives: the activation's is then taken once for both products."""
        x, matrix, bias, residual, where = jax.tree.unflatten(structure, leaves)
        x = x if where is None else jnp.where(where[..., None], x, 0)
        x = activated(x, FUNCTIONS[activation], gated) if activation else x
        low = low_rank.change(x, matrix.a, steps.get("factor", 1) * matrix.b)
        return product(x, matrix.base, bias, residual=residual, where=where, **steps) + low

    def rule(own: Callable[..., Array], arrays: Any, tangents: Any) -> Any:
        return own(*arrays), derivatives.jvp(apart, arrays, tangents)[1]

    return derivatives.with_rule(fused, rule)(*leaves)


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
