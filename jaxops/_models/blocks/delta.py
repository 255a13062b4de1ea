"""Gated DeltaNet: a short convolution, and then the gated delta rule for each head."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops._models.blocks import recurrent
from jaxops._models.blocks.block import Block, Stream
from jaxops._models.blocks.linear import Linear
from jaxops._models.blocks.recurrent import RecurrentState
from jaxops._models.blocks.state import Room, Tokens
from jaxops._models.parameters import MINUS_EXP, Parameter, Split

_MOST_PER_KEY = 16  # Each is a run of its own in every shape.


@dataclasses.dataclass(frozen=True)
class DeltaNet(Block):
    """Value head h uses key head `h % key_heads`.

    That is GGUF's order, which stays since the columns of a quantised matrix cannot move.
    """

    is_recurrent: ClassVar = True

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise ValueError(f"{self.key_heads} key heads do not divide {self.heads} value heads")
        if self.heads > _MOST_PER_KEY * self.key_heads:
            raise ValueError(
                f"over {_MOST_PER_KEY} value heads for each key head are not supported"
            )

    def _of_heads(self, size: int) -> tuple[Split, ...]:
        return (Split(self.key_heads, size, "key heads"),) * (self.heads // self.key_heads)

    @property
    def _channels(self) -> tuple[Split, ...]:
        """q, k and v, which the convolution takes together."""
        keys = Split(self.key_heads, self.key_dim, "key heads")
        return keys, keys, *self._of_heads(self.value_dim)

    def order(self, length: int, before: int = 0) -> np.ndarray:
        """Indices that put an axis of `length` in this order, from one by key head.

        Its value heads come after `before` other entries, which stay.
        """
        grouped = np.arange(before, length).reshape(
            self.key_heads, self.heads // self.key_heads, -1
        )
        return np.append(np.arange(before), grouped.swapaxes(0, 1))

    def parameters(self, width: int) -> dict[str, Any]:
        inner, heads = self._of_heads(self.value_dim), self._of_heads(1)
        inputs = {"attn_qkv": self._channels, "attn_gate": inner}
        both = Linear.declare("attn_qkv_gate", inputs, width).matrices
        rates = {"ssm_beta": heads, "ssm_alpha": heads}
        return {
            "input": dataclasses.replace(both, stays_apart=True),  # XLA would copy slices of one.
            "rates": Linear.declare("ssm_beta_alpha", rates, width),
            "conv": Parameter("ssm_conv1d.weight", (self._channels, self.conv_width), "float32"),
            "dt_bias": Parameter("ssm_dt.bias", (heads,), "float32"),
            "A": Parameter("ssm_a", (heads,), "float32", fold=MINUS_EXP),
            "norm": Parameter("ssm_norm.weight", (self.value_dim,)),
            "output": Linear.declare("ssm_out", width, inner),
        }

    def empty_state(self, room: Room) -> RecurrentState:
        channels = sum(map(room.shards.length, self._channels))
        heads = self.heads // room.shards.count, self.key_dim, self.value_dim
        return RecurrentState.empty(room, self.conv_width, channels, heads)

    def __call__(
        self, weights: dict[str, Any], stream: Stream, state: RecurrentState, tokens: Tokens
    ) -> tuple[Array, RecurrentState]:
        count = tokens.positions.size
        key_heads, heads = (n // stream.shards.count for n in (self.key_heads, self.heads))
        keys = key_heads * self.key_dim
        qkv, gate = (stream.read(Linear((matrix,), None)) for matrix in weights["input"])
        qkv, conv = recurrent.convolve(state.conv, qkv, weights["conv"], None, tokens)
        q, k, v = jnp.split(qkv, [keys, 2 * keys], axis=1)
        q, k = (jnp.tile(x, heads // key_heads).reshape(count, heads, self.key_dim) for x in (q, k))
        b, a = jnp.split(stream.read(weights["rates"]), 2, axis=1)
        y, ssm = jaxops.gated_delta_rule(
            q,
            k,
            v.reshape(count, heads, self.value_dim),
            weights["A"][None] * jax.nn.softplus(a + weights["dt_bias"][None]),
            jax.nn.sigmoid(b),
            normalize=True,
            state=state.ssm,
            **recurrent.sequences(tokens),
        )
        y = jaxops.rms_norm(y, weights["norm"], eps=self.norm.eps).reshape(gate.shape)
        both = jnp.concatenate([gate, y], axis=1)
        h = stream.write(weights["output"], both, activation="silu", gated=True)
        return h, RecurrentState(conv, ssm)
