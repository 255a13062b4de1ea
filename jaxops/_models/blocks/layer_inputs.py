"""A small embedding of each token for each layer, and the blocks that end such a layer."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._models.blocks.block import Block, Earlier, Stream
from jaxops._models.blocks.linear import Activation, Linear
from jaxops._models.blocks.norm import RMSNorm
from jaxops._models.blocks.state import Tokens
from jaxops._models.parameters import Parameter, Split


@dataclasses.dataclass(frozen=True)
class LayerInputs:
    """Each adds a part of a table's row to a map of the token's usual embedding."""

    norm: RMSNorm
    size: int

    def parameters(self, width: int, layers: int, vocabulary: Split) -> dict[str, Any]:
        total = layers * self.size
        return {
            "table": Parameter("per_layer_token_embd.weight", (vocabulary, total), "matrix"),
            "map": Linear.declare("per_layer_model_proj", total, width),
            "norm": self.norm.parameters(self.size),
        }

    def __call__(self, weights: dict[str, Any], h: Array, rows: Array) -> tuple[Array, ...]:
        """[T, size] for each layer, from the embeddings `h` and the tokens' `rows` of the table."""
        shape = h.shape[0], rows.shape[1] // self.size, self.size
        mapped = weights["map"](h, factor=h.shape[1] ** -0.5).reshape(shape)
        both = self.norm(weights["norm"], mapped) + self.size**0.5 * rows.reshape(shape)
        return jnp.unstack(both * 0.5**0.5, axis=1)


@dataclasses.dataclass(frozen=True)
class GatedInput(Block):
    """An MLP whose gated values are the layer's input."""

    size: int
    activation: Activation

    def parameters(self, width: int) -> dict[str, Any]:
        return {
            "gate": Linear.declare("inp_gate", self.size, width),
            "output": Linear.declare("proj", width, self.size),
        }

    def borrowed(self, earlier: Earlier) -> Array | None:
        return earlier.layer_input

    def __call__(
        self, weights: dict[str, Any], stream: Stream, state: None, tokens: Tokens
    ) -> tuple[Array, None]:
        x = jnp.concatenate([stream.read(weights["gate"]), stream.borrowed], axis=1)
        return stream.write(weights["output"], x, activation=self.activation, gated=True), None


@dataclasses.dataclass(frozen=True)
class Gain(Block):
    """Multiplies the hidden states by one number, which is not trained."""

    def parameters(self, width: int) -> dict[str, Any]:
        return {"gain": Parameter("layer_output_scale.weight", (1,), "float32")}

    def __call__(
        self, weights: dict[str, Any], stream: Stream, state: None, tokens: Tokens
    ) -> tuple[Array, None]:
        return stream.h * lax.stop_gradient(weights["gain"])[None], None
