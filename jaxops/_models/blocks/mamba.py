"""Mamba-2: a short convolution, and then a recurrence for each head."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxops
from jaxops._models.blocks import recurrent
from jaxops._models.blocks.block import Block, Stream
from jaxops._models.blocks.linear import Linear
from jaxops._models.blocks.recurrent import RecurrentState
from jaxops._models.blocks.state import Room, Tokens
from jaxops._models.parallel import Shards
from jaxops._models.parameters import MINUS_EXP, Parameter, Split


@dataclasses.dataclass(frozen=True)
class Mamba(Block):
    """Neighbouring heads share B and C, and their output's norm, in `groups` runs."""

    is_recurrent: ClassVar = True

    heads: int
    head_dim: int
    state_size: int
    groups: int
    conv_width: int
    dt_limit: tuple[float, float] | None = None
    conv_bias: bool = True
    bias: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.groups:
            raise ValueError(f"{self.groups} Mamba groups do not divide {self.heads} heads")

    @property
    def inner_size(self) -> int:
        return self.heads * self.head_dim

    def _of_heads(self, size: int) -> Split:
        return Split(self.heads, size, "Mamba heads")

    def _of_groups(self, size: int) -> Split:
        # Were a group's weights copied, each copy would get only a part of their gradient.
        return Split(self.groups, size, "Mamba groups", is_divisible=True)

    @property
    def _channels(self) -> tuple[Split, ...]:
        """x, B and C, which the convolution takes together."""
        return self._of_heads(self.head_dim), *[self._of_groups(self.state_size)] * 2

    def parameters(self, width: int) -> dict[str, Any]:
        inner, heads, channels = self._of_heads(self.head_dim), self._of_heads(1), self._channels
        column, by_group = (self.heads, 1), (self.groups, self.inner_size // self.groups)
        conv_bias = Parameter("ssm_conv1d.bias", (channels,), "float32")
        return {
            "input": Linear.declare("ssm_in", (inner, *channels, heads), width, bias=self.bias),
            "conv": Parameter("ssm_conv1d.weight", (channels, self.conv_width), "float32"),
            "conv_bias": conv_bias if self.conv_bias else None,
            "dt_bias": Parameter("ssm_dt.bias", (heads,), "float32"),
            "A": Parameter("ssm_a", (heads,), "float32", gguf_shape=column, fold=MINUS_EXP),
            "D": Parameter("ssm_d", (heads,), "float32", gguf_shape=column),
            "norm": Parameter("ssm_norm.weight", (inner,), gguf_shape=by_group),
            "output": Linear.declare("ssm_out", width, inner, bias=self.bias),
        }

    def empty_state(self, room: Room) -> RecurrentState:
        channels = sum(map(room.shards.length, self._channels))
        heads = self.heads // room.shards.count, self.head_dim, self.state_size
        return RecurrentState.empty(room, self.conv_width, channels, heads)

    def __call__(
        self, weights: dict[str, Any], stream: Stream, state: RecurrentState, tokens: Tokens
    ) -> tuple[Array, RecurrentState]:
        shards, count = stream.shards, tokens.positions.size
        inner, size, _ = map(shards.length, self._channels)
        gate, xbc, dt = jnp.split(
            stream.read(weights["input"]), [inner, 2 * (inner + size)], axis=1
        )
        xbc, conv = recurrent.convolve(
            state.conv, xbc, weights["conv"], weights["conv_bias"], tokens
        )
        groups = self._of_groups(self.state_size)
        bc = shards.whole_units(xbc[:, inner:].reshape(count, 2, size), groups)
        b, c = jnp.unstack(bc.reshape(count, 2, shards.units(groups), self.state_size), axis=1)
        is_stepwise = recurrent.is_stepwise(tokens)
        scan: Any = jaxops.selective_state_update if is_stepwise else jaxops.mamba_chunk_scan
        y, ssm = scan(
            state=state.ssm,
            x=xbc[:, :inner].reshape(*dt.shape, self.head_dim),
            dt=dt,
            B=b,
            C=c,
            dt_softplus=True,
            dt_limit=self.dt_limit,
            **{name: weights[name] for name in ("A", "D", "dt_bias")},
            **recurrent.sequences(tokens),
        )
        y = self._normed(y.reshape(gate.shape), gate, weights["norm"], shards)
        return stream.write(weights["output"], y), RecurrentState(conv, ssm)

    def _normed(self, y: Array, gate: Array, weight: Array, shards: Shards) -> Array:
        groups, eps = self._of_groups(self.inner_size // self.groups), self.norm.eps
        if shards.devices_per_unit(groups) == 1:
            return jaxops.rms_norm(y, weight, eps=eps, gate=gate, groups=shards.units(groups))
        y *= jax.nn.silu(gate)
        squares = shards.whole_units(jnp.mean(y * y, axis=1, keepdims=True), groups)
        return y * lax.rsqrt(squares.mean(axis=1, keepdims=True) + eps) * weight
