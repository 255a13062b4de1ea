"""Causal grouped-query attention."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from jaxops._models.blocks.block import Block, Earlier, Stream
from jaxops._models.blocks.key_values import KeyValues, Uncached
from jaxops._models.blocks.linear import Linear
from jaxops._models.blocks.rope import Rope
from jaxops._models.blocks.state import Room, Tokens
from jaxops._models.parameters import Parameter, Split


@dataclasses.dataclass(frozen=True)
class Attention(Block):
    """Each run of `heads / kv_heads` query heads shares its keys and values.

    Attributes:
        scale: Multiplies the scores.
        rope: None for a layer without positions.
        window: How many keys a query sees, its own included; None for all.
        head_norms: Whether each query and key head has an RMS norm, before RoPE.
        value_norm: Whether each value head has one, with no weight.
        keys_are_values: Whether the values are the keys before their norm and RoPE.
        gated: Whether a gate follows each query, whose sigmoid multiplies that head's result.
        sinks: Whether each head's softmax has one more logit, with no value.
        sharing: A layer that borrows has no keys or values. It reads those of the last one that
            has its window and lends.
    """

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    window: int | None = None
    head_norms: bool = False
    input_bias: bool = False
    output_bias: bool = False
    value_norm: bool = False
    keys_are_values: bool = False
    gated: bool = False
    sinks: bool = False
    sharing: Literal["lends", "borrows"] | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} KV heads do not divide {self.heads} query heads")
        if self.rope and self.rope.channels > self.head_dim:
            raise ValueError(f"RoPE cannot turn {self.rope.channels} of {self.head_dim} channels")

    @property
    def _borrows(self) -> bool:
        return self.sharing == "borrows"

    def parameters(self, width: int) -> dict[str, Any]:
        def of_queries(size: int) -> Split:
            return Split(self.kv_heads, self.heads // self.kv_heads * size, "KV heads")

        keys = Split(self.kv_heads, self.head_dim, "KV heads")
        maps = {"attn_q": of_queries(self.head_dim * (1 + self.gated))}
        norms = {"query_norm": "attn_q_norm"}
        if not self._borrows:
            maps |= {"attn_k": keys} if self.keys_are_values else {"attn_k": keys, "attn_v": keys}
            norms["key_norm"] = "attn_k_norm"
        results = of_queries(self.head_dim)
        sinks = Parameter("attn_sinks.weight", (of_queries(1),), "float32")
        return {
            "input": Linear.declare("attn_qkv", maps, width, bias=self.input_bias),
            "output": Linear.declare("attn_output", width, results, bias=self.output_bias),
            "head_norms": {
                x: Parameter(f"{name}.weight", (self.head_dim,), fold=self.norm.fold)
                for x, name in norms.items()
                if self.head_norms
            },
            "sinks": sinks if self.sinks else None,
        }

    def within(self, capacity: int) -> "Attention":
        return dataclasses.replace(self, rope=self.rope and self.rope.within(capacity))

    def empty_state(self, room: Room) -> KeyValues | None:
        if self._borrows:
            return None
        sizes = self.kv_heads // room.shards.count, self.head_dim
        # In a ring, a prompt would overwrite keys before their borrowers had seen them.
        return KeyValues.empty(room, *sizes, self.window, is_ring=self.sharing is None)

    def state_without_cache(self, room: Room) -> Uncached | None:
        return None if self._borrows else Uncached(self.window)

    def borrowed(self, earlier: Earlier) -> KeyValues | Uncached | None:
        caches = (x for x in reversed(earlier.states) if isinstance(x, KeyValues | Uncached))
        return next(x for x in caches if x.window == self.window) if self._borrows else None

    def __call__(
        self, weights: dict[str, Any], stream: Stream, cache: Any, tokens: Tokens
    ) -> tuple[Array, KeyValues | None]:
        heads, kv_heads = (n // stream.shards.count for n in (self.heads, self.kv_heads))
        seen = cache or stream.borrowed
        if not tokens.rows and (found := (seen.pool.kv_heads, seen.window)) != (
            kv_heads,
            self.window,
        ):
            message = "model: cache must have {} KV heads and a window of {}, got {} and {}"
            raise ValueError(message.format(kv_heads, self.window, *found))
        x = stream.read(weights["input"])
        x = x.reshape(x.shape[0], x.shape[1] // self.head_dim, self.head_dim)
        if self.gated:
            gate = x[:, 1 : 2 * heads : 2]
            x = jnp.concatenate([x[:, : 2 * heads : 2], x[:, 2 * heads :]], axis=1)
        if self.keys_are_values:
            x = jnp.concatenate([x, x[:, heads:]], axis=1)
        query, key, value, scale = self._turned(x, heads, tokens, weights["head_norms"])
        if self._borrows:
            y = seen.read(query, tokens, scale=scale, sinks=weights["sinks"])
        else:
            value = jaxops.rms_norm(value, eps=self.norm.eps) if self.value_norm else value
            y, cache = cache.attend(query, key, value, tokens, scale=scale, sinks=weights["sinks"])
        if self.gated:
            y *= jax.nn.sigmoid(gate)
        return stream.write(weights["output"], y.reshape(y.shape[0], heads * self.head_dim)), cache

    def _turned(
        self, x: Array, heads: int, tokens: Tokens, norms: dict[str, Any]
    ) -> tuple[Array, Array, Array, float]:
        """Queries, keys, values, and the scale of the scores."""
        rope, kv_heads = self.rope, (x.shape[1] - heads) // 2
        frequencies = np.array(rope.frequencies if rope else (), np.float32)
        query, key, value = jaxops.rope_qkv(
            x, tokens.positions, frequencies, kv_heads, **norms, eps=self.norm.eps
        )
        if rope is None or rope.magnitude == 1:
            return query, key, value, self.scale
        if rope.channels == self.head_dim:
            return query, key, value, self.scale * rope.magnitude**2
        gains = np.where(np.arange(self.head_dim) < rope.channels, rope.magnitude**2, 1)
        return query * gains.astype(np.float32)[None, None], key, value, self.scale
