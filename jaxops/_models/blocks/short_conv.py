"""A short convolution between two gates, in the place of attention."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxops._models.blocks import recurrent
from jaxops._models.blocks.block import Block, Stream
from jaxops._models.blocks.linear import Linear
from jaxops._models.blocks.recurrent import RecurrentState
from jaxops._models.blocks.state import Room, Tokens
from jaxops._models.parameters import Parameter, Split


@dataclasses.dataclass(frozen=True)
class ShortConv(Block):
    """`out(C * conv(B * x))`, where one product gives B, C and x."""

    is_recurrent: ClassVar = True

    channels: int
    conv_width: int
    bias: bool = False

    def parameters(self, width: int) -> dict[str, Any]:
        channels = Split(self.channels, 1, "convolution channels")
        conv_bias = Parameter("shortconv.conv.bias", (channels,), "float32")
        return {
            "input": Linear.declare("shortconv.in_proj", (channels,) * 3, width, bias=self.bias),
            "conv": Parameter("shortconv.conv.weight", (channels, self.conv_width), "float32"),
            "conv_bias": conv_bias if self.bias else None,
            "output": Linear.declare("shortconv.out_proj", width, channels, bias=self.bias),
        }

    def empty_state(self, room: Room) -> RecurrentState:
        return RecurrentState.empty(room, self.conv_width, self.channels // room.shards.count)

    def __call__(
        self, weights: dict[str, Any], stream: Stream, state: RecurrentState, tokens: Tokens
    ) -> tuple[Array, RecurrentState]:
        b, c, x = jnp.split(stream.read(weights["input"]), 3, axis=1)
        filters = weights["conv"], weights["conv_bias"]
        y, conv = recurrent.convolve(state.conv, b * x, *filters, tokens, activation=None)
        return stream.write(weights["output"], c * y), RecurrentState(conv, None)
