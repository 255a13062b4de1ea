"""Mixtures of MLPs, of which a router chooses a few for each token."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from jaxops._models.blocks.block import Stream
from jaxops._models.blocks.linear import FUNCTIONS, Linear, activated
from jaxops._models.blocks.mlp import MLP
from jaxops._models.blocks.routers import Router
from jaxops._models.blocks.state import Tokens
from jaxops._models.parameters import Parameter, Split


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts(MLP):
    """MLPs of one `size`, and perhaps one of `shared_size` that every token uses.

    Attributes:
        shared_gate: Whether a sigmoid of the input multiplies the shared one's result.
        latent_size: If not 0, the experts' own width, which two more maps lead to and from.
    """

    router: Router
    shared_size: int = 0
    shared_gate: bool = False
    latent_size: int = 0

    @property
    def _experts(self) -> Split:
        return Split(self.router.count, 1, "experts")

    def parameters(self, width: int) -> dict[str, Any]:
        inner, stack = self.latent_size or width, (self._experts,)
        declared: dict[str, Any] = {
            "router": self.router.parameters(width),
            "experts": self._maps("_exps", inner, self.size, experts=stack, bias=self.bias),
        }
        if self.shared_size:
            columns = Split(self.shared_size, 1, "MLP columns")
            declared["shared"] = self._maps("_shexp", width, columns)
        if self.shared_gate:
            declared["shared_gate"] = Parameter("ffn_gate_inp_shexp.weight", (1, width))
        if self.latent_size:
            declared["to_latent"] = Linear.declare("ffn_latent_down", inner, width)
            declared["from_latent"] = Linear.declare("ffn_latent_up", width, inner)
        return declared

    def __call__(
        self, weights: dict[str, Any], stream: Stream, state: None, tokens: Tokens
    ) -> tuple[Array, None]:
        x, where = stream.normed(), stream.is_real
        inner = weights["to_latent"](x, where=where) if self.latent_size else x
        y = self._mixed(weights["experts"], stream, inner, *self.router(weights["router"], x))
        y = weights["from_latent"](y, where=where) if self.latent_size else y
        if self.shared_size:
            shared = self._dense(weights["shared"], stream, x)
            if self.shared_gate:
                shared *= jax.nn.sigmoid(jaxops.linear(x, weights["shared_gate"]))
            y += shared
        return stream.plus(stream.shards.sum(y)), None

    def _dense(self, maps: dict[str, Linear], stream: Stream, x: Array) -> Array:
        where = stream.is_real
        x = maps["input"](x, where=where)
        return maps["output"](x, self.activation, self.gated, where=where)

    def _mixed(
        self, maps: dict[str, Linear], stream: Stream, x: Array, shares: Array, chosen: Array
    ) -> Array:
        """This device's experts' part of the mixture."""
        chosen = stream.shards.own(chosen, self._experts)
        if stream.is_real is not None:
            chosen = jnp.where(stream.is_real[:, None], chosen, -1)
        y = self._activated(maps["input"].of_experts(x[:, None], chosen))
        y = shares[..., None] * maps["output"].of_experts(y, chosen)
        # Term by term, since XLA's sum over this axis is as slow on a CPU as the products are.
        return functools.reduce(jnp.add, jnp.unstack(y, axis=1))

    def _activated(self, x: Array) -> Array:
        named = self.activation
        return activated(x, FUNCTIONS[named] if isinstance(named, str) else named, self.gated)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClampedExperts(Experts):
    """Their gates and values stop at a `limit`, the values get 1 more, and SiLU has a `slope`."""

    limit: float = 7.0
    slope: float = 1.702

    def _activated(self, x: Array) -> Array:
        gate, values = jnp.split(jnp.minimum(x, self.limit), 2, axis=-1)
        return gate * jax.nn.sigmoid(self.slope * gate) * (jnp.maximum(values, -self.limit) + 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertsBesideMLP(Experts):
    """The shared MLP and the experts each lie between norms of their own, as the router has one."""

    def parameters(self, width: int) -> dict[str, Any]:
        norms = "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"
        return {
            "router": self.router.parameters(width),
            "router_norm": Parameter("ffn_gate_inp.scale", (width,)),
            "experts": self._maps("_exps", width, self.size, experts=(self._experts,)),
            "gains": Parameter("ffn_down_exps.scale", (self.router.count,), "float32"),
            "shared": self._maps("", width, Split(self.shared_size, 1, "MLP columns")),
            "norms": [Parameter(f"{name}.weight", (width,)) for name in norms],
        }

    def __call__(
        self, weights: dict[str, Any], stream: Stream, state: None, tokens: Tokens
    ) -> tuple[Array, None]:
        h, norm, whole = stream.h, self.norm, stream.shards.sum
        before, after_shared, after = weights["norms"]
        routed = norm(weights["router_norm"], h) * h.shape[1] ** -0.5
        shares, chosen = self.router(weights["router"], routed)
        shares *= weights["gains"][chosen]
        mixed = self._mixed(weights["experts"], stream, norm(before, h), shares, chosen)
        shared = self._dense(weights["shared"], stream, stream.normed())
        return stream.plus(norm(after_shared, whole(shared)) + norm(after, whole(mixed))), None
