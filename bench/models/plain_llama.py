"""A Llama written in the plainest way on the public ops: nothing is stacked, and nothing fused."""

import dataclasses
from pathlib import Path
from typing import Any

import gguf
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops
from jaxops import KVCache, QuantizedArray

Weights = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    kv_heads: int
    head_dim: int
    rope_base: float
    eps: float


def load(path: Path) -> tuple[Config, Weights]:
    """From a GGUF file whose head is its embedding table."""
    file = gguf.GGUFReader(path)
    keys = ["block_count", "attention.head_count_kv", "rope.dimension_count", "rope.freq_base"]
    keys.append("attention.layer_norm_rms_epsilon")
    config = Config(*(file.fields[f"llama.{key}"].contents() for key in keys))

    def on_device(tensor: gguf.ReaderTensor) -> Array | QuantizedArray:
        if tensor.data.dtype != np.uint8:
            return jnp.array(tensor.data)
        shape = tensor.shape[::-1].tolist()
        return QuantizedArray.from_ggml(tensor.data, tensor.tensor_type.name, shape).repack()

    return config, {x.name.removesuffix(".weight"): on_device(x) for x in file.tensors}


def read(
    config: Config, weights: Weights, tokens: Array, caches: list[KVCache]
) -> tuple[Array, list[KVCache]]:
    """The logits [B, V] that follow `tokens` [B, T]."""
    positions = caches[0].lengths[:, None] + jnp.arange(tokens.shape[1])
    frequencies = config.rope_base ** -np.linspace(0, 1, config.head_dim // 2, endpoint=False)
    in_heads = *tokens.shape, -1, config.head_dim

    def layer(at: str, h: Array, cache: KVCache) -> tuple[Array, KVCache]:
        x = jaxops.rms_norm(h, weights[f"{at}.attn_norm"], eps=config.eps)
        q, k, v = (jaxops.linear(x, weights[f"{at}.attn_{n}"]).reshape(in_heads) for n in "qkv")
        q, k = (jaxops.rope(y, positions, frequencies, interleaved=True) for y in (q, k))
        cache = cache.append(k, v)
        y = jaxops.attention(q, cache, is_causal=True).reshape(*tokens.shape, -1)
        h += jaxops.linear(y, weights[f"{at}.attn_output"])
        x = jaxops.rms_norm(h, weights[f"{at}.ffn_norm"], eps=config.eps)
        gate, up = (jaxops.linear(x, weights[f"{at}.ffn_{n}"]) for n in ("gate", "up"))
        return h + jaxops.linear(jax.nn.silu(gate) * up, weights[f"{at}.ffn_down"]), cache

    h, caches = jaxops.embed(weights["token_embd"], tokens), list(caches)
    for i, cache in enumerate(caches):
        h, caches[i] = layer(f"blk.{i}", h, cache)
    x = jaxops.rms_norm(h[:, -1], weights["output_norm"], eps=config.eps)
    return jaxops.linear(x, weights["token_embd"]), caches


@jax.jit(static_argnames=("config", "steps"))
def generate(config: Config, weights: Weights, prompt: Array, steps: int) -> tuple[Array, Array]:
    """Reads `prompt` [1, T] and then `steps` greedy tokens. Returns those, and the last logits."""

    def step(state: tuple[Array, list[KVCache]], _: None) -> Any:
        logits, caches = state
        token = jaxops.top_k(logits, 1)[1]
        return read(config, weights, token, caches), token[0, 0]

    sizes = 1, prompt.shape[1] + steps, config.kv_heads, config.head_dim
    caches = [KVCache.create(*sizes) for _ in range(config.layers)]
    (logits, _), tokens = lax.scan(step, read(config, weights, prompt, caches), length=steps)
    return tokens, logits
