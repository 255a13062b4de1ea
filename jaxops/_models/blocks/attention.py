"""Causal grouped-query attention."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

import jaxops
from jaxops._models.blocks.block import Block, Stream
from jaxops._models.blocks.key_values import KeyValues
from jaxops._models.blocks.linear import Linear
from jaxops._models.blocks.state import Room, Tokens
from jaxops._models.parameters import Parameter, Split


@dataclasses.dataclass(frozen=True)
class Attention(Block):
    """Each run of `heads / kv_heads` query heads shares its keys and values.

    Attributes:
        scale: Multiplies the scores.
        frequencies: RoPE's, one per pair of channels; empty for a layer without positions.
        window: How many keys a query sees, its own included; None for all.
        head_norms: Whether each query and key head has an RMS norm, before RoPE.
    """

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    window: int | None = None
    head_norms: bool = False
    input_bias: bool = False
    output_bias: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} KV heads do not divide {self.heads} query heads")

    def parameters(self, width: int) -> dict[str, Any]:
        queries = Split(self.kv_heads, self.heads // self.kv_heads * self.head_dim, "KV heads")
        keys = Split(self.kv_heads, self.head_dim, "KV heads")
        maps = {"attn_q": queries, "attn_k": keys, "attn_v": keys}
        norms = {"query_norm": "attn_q_norm", "key_norm": "attn_k_norm"} if self.head_norms else {}
        return {
            "input": Linear.declare("attn_qkv", maps, width, bias=self.input_bias),
            "output": Linear.declare("attn_output", width, queries, bias=self.output_bias),
            "head_norms": {
                x: Parameter(f"{name}.weight", (self.head_dim,)) for x, name in norms.items()
            },
        }

    def empty_state(self, room: Room) -> KeyValues:
        return KeyValues.empty(room, self.kv_heads // room.shards.count, self.head_dim, self.window)

    def __call__(
        self, weights: dict[str, Any], stream: Stream, cache: KeyValues, tokens: Tokens
    ) -> tuple[Array, KeyValues]:
        heads, kv_heads = (n // stream.shards.count for n in (self.heads, self.kv_heads))
        if (found := (cache.pool.kv_heads, cache.window)) != (kv_heads, self.window):
            message = "model: cache must have {} KV heads and a window of {}, got {} and {}"
            raise ValueError(message.format(kv_heads, self.window, *found))
        count = tokens.positions.size
        qkv = stream.read(weights["input"]).reshape(count, heads + 2 * kv_heads, self.head_dim)
        frequencies = np.array(self.frequencies, np.float32)
        query, key, value = jaxops.rope_qkv(
            qkv, tokens.positions, frequencies, kv_heads, **weights["head_norms"], eps=self.norm.eps
        )
        y, cache = cache.attend(query, key, value, tokens, scale=self.scale)
        return stream.write(weights["output"], y.reshape(count, heads * self.head_dim)), cache
