"""The blocks that work on each token alone: an MLP, or a mixture of them."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from jaxops._models.blocks.block import Block, Stream
from jaxops._models.blocks.linear import Activation, Linear, activated
from jaxops._models.blocks.state import Tokens
from jaxops._models.parameters import Parameter, Split

_FUNCTIONS = {"silu": jax.nn.silu, "gelu_tanh": jax.nn.gelu}  # No kernel fuses those of experts.


@dataclasses.dataclass(frozen=True)
class MLP(Block):
    """`down(activation(gate(x)) * up(x))`, or without a gate `down(activation(up(x)))`."""

    size: int
    bias: bool = False
    activation: Activation = "silu"
    gated: bool = True

    def parameters(self, width: int) -> dict[str, Any]:
        return self._maps("", width, Split(self.size, 1, "MLP columns"), bias=self.bias)

    def _maps(self, suffix: str, width: int, size: int | Split, **traits: Any) -> dict[str, Linear]:
        gate, up, both, down = (f"ffn_{x}{suffix}" for x in ("gate", "up", "gate_up", "down"))
        name, rows = (both, {gate: size, up: size}) if self.gated else (up, size)
        return {
            "input": Linear.declare(name, rows, width, **traits),
            "output": Linear.declare(down, width, size, **traits),
        }

    def __call__(
        self, weights: dict[str, Any], stream: Stream, state: None, tokens: Tokens
    ) -> tuple[Array, None]:
        x = stream.read(weights["input"])
        return stream.write(
            weights["output"], x, activation=self.activation, gated=self.gated
        ), None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts(MLP):
    """`count` MLPs, of which a router mixes `active` for each token, and one that all share."""

    count: int
    active: int
    shared_size: int

    def __post_init__(self) -> None:
        if self.active > self.count:
            raise ValueError(f"a token cannot use {self.active} of {self.count} experts")

    @property
    def _experts(self) -> Split:
        return Split(self.count, 1, "experts")

    def parameters(self, width: int) -> dict[str, Any]:
        return {
            "router": Parameter("ffn_gate_inp.weight", (self.count, width)),
            "experts": self._maps("_exps", width, self.size, experts=(self._experts,)),
            "shared": self._maps("_shexp", width, Split(self.shared_size, 1, "MLP columns")),
        }

    def __call__(
        self, weights: dict[str, Any], stream: Stream, state: None, tokens: Tokens
    ) -> tuple[Array, None]:
        x, experts, shared = stream.normed(), weights["experts"], weights["shared"]
        # Exact, since a rounded score can choose another expert.
        scores, chosen = jaxops.top_k(jaxops.linear(x, weights["router"], exact=True), self.active)
        chosen, where = stream.shards.own(chosen, self._experts), stream.is_real
        if where is not None:
            chosen = jnp.where(where[:, None], chosen, -1)
        function = (
            _FUNCTIONS[self.activation] if isinstance(self.activation, str) else self.activation
        )
        y = activated(experts["input"].of_experts(x[:, None], chosen), function, self.gated)
        y = jax.nn.softmax(scores)[..., None] * experts["output"].of_experts(y, chosen)
        # Term by term, since XLA's sum over this axis is as slow on a CPU as the products are.
        y = functools.reduce(jnp.add, jnp.unstack(y, axis=1))
        y += shared["output"](
            shared["input"](x, where=where), self.activation, self.gated, where=where
        )
        return stream.plus(y), None
