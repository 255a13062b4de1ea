"""The ways in which a token chooses its experts."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from jaxops._models.parameters import Parameter


@dataclasses.dataclass(frozen=True)
class Router:
    """Takes the `active` of `count` experts with the best scores, and weighs them by a softmax.

    Attributes:
        normalized: Whether the weights of the chosen add up to 1, and not those of all.
    """

    count: int
    active: int
    normalized: bool = True
    bias: bool = False

    def __post_init__(self) -> None:
        if self.active > self.count:
            raise ValueError(f"a token cannot use {self.active} of {self.count} experts")

    def parameters(self, width: int) -> dict[str, Any]:
        return {
            "weight": Parameter("ffn_gate_inp.weight", (self.count, width)),
            "bias": Parameter("ffn_gate_inp.bias", (self.count,)) if self.bias else None,
        }

    def _scores(self, weights: dict[str, Any], x: Array) -> Array:
        # Exact, since a rounded score can choose another expert.
        return jaxops.linear(x, weights["weight"], weights["bias"], exact=True)

    def __call__(self, weights: dict[str, Any], x: Array) -> tuple[Array, Array]:
        """The weights of each token's experts, and their numbers: [T, active] each."""
        if not self.normalized:
            return jaxops.top_k(jax.nn.softmax(self._scores(weights, x)), self.active)
        scores, chosen = jaxops.top_k(self._scores(weights, x), self.active)
        return jax.nn.softmax(scores), chosen


@dataclasses.dataclass(frozen=True)
class SigmoidRouter(Router):
    """Weighs by sigmoids, times a `factor`. An offset for each expert sways only the choice.

    That is made among the `active_groups` of `groups` runs of experts whose two best are the best.
    """

    factor: float = 1.0
    groups: int = 1
    active_groups: int = 1

    def __post_init__(self) -> None:
        size, rest = divmod(self.count, self.groups)
        fits = self.active <= size * self.active_groups <= self.count
        if rest or not fits or (size < 2 and self.groups > 1):
            raise ValueError(
                f"a token cannot use {self.active} of {self.count} experts from "
                f"{self.active_groups} of {self.groups} groups"
            )

    def parameters(self, width: int) -> dict[str, Any]:
        offsets = Parameter("exp_probs_b.bias", (self.count,), "float32")
        return super().parameters(width) | {"offsets": offsets}

    def __call__(self, weights: dict[str, Any], x: Array) -> tuple[Array, Array]:
        scores = jax.nn.sigmoid(self._scores(weights, x))
        merits = scores + weights["offsets"][None]
        if self.active_groups < self.groups:
            by_group = merits.reshape(x.shape[0], self.groups, self.count // self.groups)
            _, best = jaxops.top_k(jaxops.top_k(by_group, 2)[0].sum(axis=2), self.active_groups)
            is_open = (best[:, :, None] == jnp.arange(self.groups)[None, None]).any(axis=1)
            merits = jnp.where(is_open[:, :, None], by_group, -jnp.inf).reshape(merits.shape)
        _, chosen = jaxops.top_k(merits, self.active)
        scores = jnp.take_along_axis(scores, chosen, axis=1)
        if self.normalized:
            scores /= scores.sum(axis=1, keepdims=True) + 1e-20
        return self.factor * scores, chosen
