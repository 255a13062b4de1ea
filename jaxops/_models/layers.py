"""Norms, projections and MLPs, each a pytree of its weights."""

import dataclasses
import functools
from typing import Any, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array

import jaxops

Weight = Array | jaxops.QuantizedArray
_Class = TypeVar("_Class", bound=type)
_GATED: dict[str, Any] = {"activation": "silu", "gated": True}


def static() -> Any:
    """A field that is part of a pytree's structure, not one of its leaves."""
    return dataclasses.field(metadata={"static": True})


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: _Class) -> _Class:
    """Makes a class a frozen dataclass that JAX's transformations look into."""
    dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
    return jax.tree_util.register_dataclass(cls)


@pytree
class Norm:
    weight: Array
    eps: float = static()

    def __call__(self, x: Array, gate: Array | None = None, groups: int = 1) -> Array:
        return jaxops.rms_norm(x, self.weight, eps=self.eps, gate=gate, groups=groups)


@pytree
class Projection:
    """Linear maps of one input, with their outputs side by side.

    Maps that are stored in the same type are stacked into one part, which is one kernel call.
    """

    parts: tuple[Weight, ...]
    bias: Array | None

    def __call__(self, x: Array, norm: Norm | None = None, *, gated: bool = False) -> Array:
        """Maps `norm(x)` or, if `x` is a gate and then the values, `silu(gate) * values`."""
        steps: dict[str, Any] = {"norm": norm.weight, "eps": norm.eps} if norm else {}
        if len(self.parts) == 1:
            return self._single(x, gated, **steps)
        steps |= _GATED if gated else {}
        return self._joined([jaxops.fused_linear(x, part, **steps) for part in self.parts])

    def added_to(self, h: Array, factor: float, x: Array, *, gated: bool = False) -> Array:
        """`h + factor * self(x)`, for a single map."""
        return self._single(x, gated, residual=h, factor=factor)

    def of_experts(self, x: Array, experts: Array) -> Array:
        return self._joined([jaxops.expert_linear(x, part, experts) for part in self.parts])

    def _single(self, x: Array, gated: bool, **steps: Any) -> Array:
        [weight] = self.parts
        bias = None if self.bias is None else self._own_bias(self.bias.astype(x.dtype))
        return jaxops.fused_linear(x, weight, bias, **steps, **_GATED if gated else {})

    def _joined(self, outputs: list[Array]) -> Array:
        y = jnp.concatenate(outputs, axis=-1)
        return y if self.bias is None else y + self._own_bias(self.bias.astype(y.dtype))

    def _own_bias(self, bias: Array) -> Array:
        """On a mesh, each device's term may take only a share."""
        return bias


@pytree
class MLP:
    gate_up: Projection
    down: Projection

    def __call__(self, x: Array) -> Array:
        return self.down(self.gate_up(x), gated=True)

    def of_experts(self, x: Array, experts: Array) -> Array:
        gate, values = jnp.split(self.gate_up.of_experts(x, experts), 2, axis=-1)
        return self.down.of_experts(values * jax.nn.silu(gate), experts)


@pytree
class Experts:
    """MLPs stacked on a leading axis, of which the router mixes a few for each token."""

    router: Array
    mlps: MLP
    active: int = static()

    def __call__(self, x: Array) -> Array:
        # Exact, since a rounded score can choose another expert.
        scores, chosen = jaxops.top_k(jaxops.linear(x, self.router, exact=True), self.active)
        outputs = self.mlps.of_experts(x[..., None, :], chosen)
        # Term by term, since XLA's sum over this axis is as slow on a CPU as the products are.
        terms = jnp.unstack(jax.nn.softmax(scores)[..., None] * outputs, axis=-2)
        return functools.reduce(jnp.add, terms)
