"""Models with the shapes of Granite 4.0 H, and random weights."""

import json
import math
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np


def _layers(count: int, attention: list[int]) -> dict[str, Any]:
    kinds = ["attention" if index in attention else "mamba" for index in range(count)]
    return {"num_hidden_layers": count, "layer_types": kinds}


_COMMON = {
    "model_type": "granitemoehybrid",
    "vocab_size": 100352,
    "max_position_embeddings": 32768,
    "eos_token_id": 100257,
    "tie_word_embeddings": True,
    "position_embedding_type": "nope",
    "rms_norm_eps": 1e-5,
    "embedding_multiplier": 12,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "mamba_n_heads": 48,
    "mamba_d_state": 128,
}
H_350M: dict[str, Any] = {
    **_COMMON,
    **_layers(32, [10, 13, 17, 27]),
    "hidden_size": 768,
    "intermediate_size": 2048,
    "shared_intermediate_size": 2048,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "attention_multiplier": 1 / 64,
    "residual_multiplier": 0.246,
    "logits_scaling": 3,
}
# One of h-tiny's four runs of ten layers: the whole would need 14 GB for a peer in bfloat16.
H_TINY_QUARTER: dict[str, Any] = {
    **_COMMON,
    **_layers(10, [5]),
    "hidden_size": 1536,
    "intermediate_size": 512,
    "shared_intermediate_size": 1024,
    "num_local_experts": 64,
    "num_experts_per_tok": 6,
    "attention_multiplier": 1 / 128,
    "residual_multiplier": 0.22,
    "logits_scaling": 6,
}


def layer_shapes(config: dict[str, Any], kind: str) -> dict[str, tuple[int, ...]]:
    width, shared = config["hidden_size"], config["shared_intermediate_size"]
    shapes: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
        "shared_mlp.input_linear.weight": (2 * shared, width),
        "shared_mlp.output_linear.weight": (width, shared),
    }
    if experts := config["num_local_experts"]:
        size = config["intermediate_size"]
        shapes["block_sparse_moe.router.layer.weight"] = (experts, width)
        shapes["block_sparse_moe.input_linear.weight"] = (experts, 2 * size, width)
        shapes["block_sparse_moe.output_linear.weight"] = (experts, width, size)
    if kind == "attention":
        kv_width = width * config["num_key_value_heads"] // config["num_attention_heads"]
        rows = {"q": width, "k": kv_width, "v": kv_width, "o": width}
        return shapes | {f"self_attn.{x}_proj.weight": (size, width) for x, size in rows.items()}
    heads, inner = config["mamba_n_heads"], 2 * width
    channels = inner + 2 * config["mamba_d_state"]
    return shapes | {
        "mamba.in_proj.weight": (inner + channels + heads, width),
        "mamba.out_proj.weight": (width, inner),
        "mamba.conv1d.weight": (channels, 1, 4),
        "mamba.conv1d.bias": (channels,),
        "mamba.norm.weight": (inner,),
        **{f"mamba.{name}": (heads,) for name in ("dt_bias", "A_log", "D")},
    }


def write(folder: Path, config: dict[str, Any], dtype: Any = jnp.bfloat16) -> None:
    """Saves a checkpoint, with a shard for each layer."""
    from safetensors.numpy import save_file

    rng = np.random.default_rng(0)
    # Repeating a pool is much quicker than drawing each value. Its prime length keeps rows apart.
    pool = rng.normal(0, 0.02, 1_000_003).astype(dtype)

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if "norm" in name:
            return np.ones(shape, dtype)
        if name.startswith("model.layers") and (len(shape) == 1 or "conv1d" in name):
            return rng.normal(-3 if "dt_bias" in name else 0, 0.3, shape).astype(dtype)
        rolled = np.roll(pool, rng.integers(pool.size))
        return np.resize(rolled, math.prod(shape)).reshape(shape)

    width = config["hidden_size"]
    shards: list[dict[str, tuple[int, ...]]] = [
        {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    ]
    for index, kind in enumerate(config["layer_types"]):
        shapes = layer_shapes(config, kind)
        shards.append({f"model.layers.{index}.{name}": shape for name, shape in shapes.items()})

    folder.mkdir()
    weight_map: dict[str, str] = {}
    for index, shapes in enumerate(shards):
        file = f"model-{index}.safetensors"
        save_file({name: draw(name, shape) for name, shape in shapes.items()}, folder / file)
        weight_map |= dict.fromkeys(shapes, file)
    listing = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing))
    (folder / "config.json").write_text(json.dumps(config))
