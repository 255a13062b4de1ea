"""Tiny models with the traits of each family, and transformers' logits for them.

`python -m tests.models.record` records the logits, and the tensors' names and shapes. The weights
are not stored: each is drawn again from its name.
"""

import dataclasses
import functools
import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

RECORDING = Path(__file__).with_name("recorded.npz")
VOCAB = 48
TOKENS = np.arange(19) * 7 % VOCAB

_COMMON = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 2, "eos_token_id": 2}
_LLAMA = _COMMON | {
    "model_type": "llama",
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-3,
    "rope_theta": 500.0,
}
_GRANITE = _LLAMA | {
    "model_type": "granite",
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.125,
    "logits_scaling": 6.0,
    "tie_word_embeddings": True,
}
_HYBRID = _GRANITE | {
    "model_type": "granitemoehybrid",
    "layer_types": ["mamba", "attention"],
    "position_embedding_type": "nope",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "intermediate_size": 32,
    "shared_intermediate_size": 96,
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 8,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}

CONFIGS = {
    "llama": _LLAMA,
    "llama3": _LLAMA
    | {"rope_scaling": _LLAMA3_ROPE, "head_dim": 16, "attention_bias": True, "mlp_bias": True},
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": 5},
    "ministral": _LLAMA
    | {
        "model_type": "mistral",
        "head_dim": 8,
        "sliding_window": 5,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "qwen2": _LLAMA
    | {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 1,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
    "qwen3": _LLAMA | {"model_type": "qwen3", "head_dim": 12, "sliding_window": 4},
    "granite": _GRANITE,
    "hybrid": _HYBRID,
    "hybrid-experts": _HYBRID | _EXPERTS,
    "hybrid-rope": _HYBRID
    | {
        "position_embedding_type": "rope",
        "layer_types": ["full_attention", "linear_attention"],
        "mamba_n_groups": 2,
        "mamba_proj_bias": True,
        "tie_word_embeddings": False,
    },
    "hybrid-experts-rope": _HYBRID
    | _EXPERTS
    | {"position_embedding_type": "rope", "layer_types": ["attention", "attention"]},
    "mamba2": _COMMON
    | {
        "model_type": "mamba2",
        "num_heads": 4,
        "head_dim": 16,
        "state_size": 12,
        "n_groups": 2,
        "conv_kernel": 3,
        "chunk_size": 8,
        "use_conv_bias": False,
        "time_step_limit": [0.05, 0.3],
    },
}


def draw(name, shape):
    """Far from the stock initial values, whose ones and tiny matrices would hide mix-ups."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    mean = 1 if "norm" in name else -2 if "dt_bias" in name else 0
    return (mean + 0.3 * values).astype(np.float32)


@functools.cache
def _recording():
    with np.load(RECORDING) as arrays:
        return dict(arrays)


def logits(name):
    """transformers' logits for TOKENS."""
    return _recording()[name]


def tensors(name):
    shapes = json.loads(_recording()["shapes"].item())[name]
    return {tensor: draw(tensor, shape) for tensor, shape in shapes.items()}


def write(folder, name, *, weights=None, **changes):
    """Saves a model, with `changes` to its config."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | changes))
    save_file(tensors(name) if weights is None else weights, folder / "model.safetensors")
    return folder


def block(model, layer, index):
    """The weights of a layer's mixer (0) or its MLP (1)."""
    return model.weights.blocks[2 * layer + index][1]


def with_weights(model, **changes):
    return dataclasses.replace(model, weights=model.weights._replace(**changes))
