"""Causal grouped-query attention."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops._models.blocks.block import Block, Stream
from jaxops._models.blocks.key_values import KeyValues
from jaxops._models.blocks.linear import Linear
from jaxops._models.blocks.norm import RMSNorm
from jaxops._models.blocks.state import Room, Tokens
from jaxops._models.parameters import Split


@dataclasses.dataclass(frozen=True)
class Attention(Block):
    """Each run of `heads / kv_heads` query heads shares its keys and values.

    Attributes:
        scale: Multiplies the scores.
        frequencies: RoPE's, one per pair of channels; empty for a layer without positions.
        window: How many keys a query sees, its own included; None for all.
        head_norms: Those of each query and key head, before RoPE.
    """

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    window: int | None = None
    head_norms: tuple[RMSNorm, RMSNorm] | tuple[()] = ()
    input_bias: bool = False
    output_bias: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} KV heads do not divide {self.heads} query heads")

    def parameters(self, width: int) -> dict[str, Any]:
        queries = Split(self.kv_heads, self.heads // self.kv_heads * self.head_dim, "KV heads")
        keys = Split(self.kv_heads, self.head_dim, "KV heads")
        maps = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        return {
            "input": Linear.declare("attn_qkv", maps, width, bias=self.input_bias),
            "output": Linear.declare("attn_output", width, queries, bias=self.output_bias),
            "head_norms": tuple(norm.parameters(self.head_dim) for norm in self.head_norms),
        }

    def empty_state(self, room: Room) -> KeyValues:
        return KeyValues.empty(room, self.kv_heads // room.shards.count, self.head_dim, self.window)

    def __call__(
        self, weights: dict[str, Any], stream: Stream, cache: KeyValues, tokens: Tokens
    ) -> tuple[Array, KeyValues]:
        heads, kv_heads = (n // stream.shards.count for n in (self.heads, self.kv_heads))
        count = tokens.positions.size
        qkv = stream.read(weights["input"]).reshape(count, heads + 2 * kv_heads, self.head_dim)
        ends = heads, heads + kv_heads
        if self.head_norms:
            *qk, value = jnp.split(qkv, ends, axis=1)
            parts = zip(self.head_norms, weights["head_norms"], qk, strict=True)
            qkv = jnp.concatenate([*(norm(w, x) for norm, w, x in parts), value], axis=1)
        turned = qkv
        if self.frequencies:  # Turning the values too, for nothing, costs less than slicing first.
            turned = jaxops.rope(qkv, tokens.positions, np.array(self.frequencies, np.float32))
        query, key, value = turned[:, :heads], turned[:, heads : ends[1]], qkv[:, ends[1] :]
        y, cache = cache.attend(query, key, value, tokens, self.window, scale=self.scale)
        return stream.write(weights["output"], y.reshape(count, heads * self.head_dim)), cache
