"""The block that works on each token alone."""

import dataclasses
from typing import Any

from jax import Array

from jaxops._models.blocks.block import Block, Stream
from jaxops._models.blocks.linear import Activation, Linear
from jaxops._models.blocks.state import Tokens
from jaxops._models.parameters import Split


@dataclasses.dataclass(frozen=True)
class MLP(Block):
    """`down(activation(gate(x)) * up(x))`, or without a gate `down(activation(up(x)))`.

    Attributes:
        is_stacked: Whether the gate has no tensor of its own, and is the first half of `up`.
    """

    size: int
    bias: bool = False
    activation: Activation = "silu"
    gated: bool = True
    is_stacked: bool = False

    def parameters(self, width: int) -> dict[str, Any]:
        return self._maps("", width, Split(self.size, 1, "MLP columns"), bias=self.bias)

    def _maps(self, suffix: str, width: int, size: int | Split, **traits: Any) -> dict[str, Linear]:
        gate, up, both, down = (f"ffn_{x}{suffix}" for x in ("gate", "up", "gate_up", "down"))
        if self.gated and not self.is_stacked:
            first = Linear.declare(both, {gate: size, up: size}, width, **traits)
        else:
            first = Linear.declare(up, (size,) * (1 + self.gated), width, **traits)
        return {"input": first, "output": Linear.declare(down, width, size, **traits)}

    def __call__(
        self, weights: dict[str, Any], stream: Stream, state: None, tokens: Tokens
    ) -> tuple[Array, None]:
        x = stream.read(weights["input"])
        h = stream.write(weights["output"], x, activation=self.activation, gated=self.gated)
        return h, None
