"""Tiny models with the traits of each family, and transformers' logits for them.

`python -m tests.models.record` records the logits, and the tensors' names and shapes. The weights
are not stored: each is drawn again from its name.
"""

import dataclasses
import functools
import json
import re
import zlib
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import save_file

import jaxops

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
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_SMALL_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN3_EXPERTS = _LLAMA | _SMALL_EXPERTS | {"model_type": "qwen3_moe", "head_dim": 16}
_QWEN35 = _LLAMA | {
    "model_type": "qwen3_5_text",
    "full_attention_interval": 2,
    "head_dim": 16,
    "partial_rotary_factor": 0.5,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_GEMMA = _LLAMA | {"head_dim": 16, "sliding_window": 5, "final_logit_softcapping": 6.0}
_GEMMA4 = _GEMMA | {
    "model_type": "gemma4_text",
    "head_dim": 8,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 500.0,
            "partial_rotary_factor": 0.5,
        },
    },
}
_NEMOTRON = _LLAMA | {
    "model_type": "nemotron_h",
    "num_hidden_layers": 3,
    "head_dim": 16,
    "layer_norm_epsilon": 1e-2,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 8,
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
    "qwen3.5": _QWEN35 | {"linear_num_value_heads": 2},
    "qwen3.5-experts": _QWEN35
    | _SMALL_EXPERTS
    | {
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": 64,
        "rope_scaling": YARN | {"mscale": 1.5, "mscale_all_dim": 0.5},
    },
    "gemma3": _GEMMA
    | {
        "model_type": "gemma3_text",
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 5,
        "rope_local_base_freq": 30.0,
        "rope_scaling": {"rope_type": "linear", "factor": 3.0},
    },
    "gemma4": _GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCAB,
    },
    "gemma4-experts": _GEMMA4
    | _SMALL_EXPERTS
    | {
        "enable_moe_block": True,
        "top_k_experts": 2,
        "attention_k_eq_v": True,
        "num_key_value_heads": 4,
        "num_global_key_value_heads": 2,
    },
    "gemma4-unified": _GEMMA4
    | {"model_type": "gemma4_unified_text", "hidden_size_per_layer_input": 8},
    "qwen3-experts": _QWEN3_EXPERTS | {"norm_topk_prob": True, "rope_scaling": YARN},
    "qwen3-mixed": _QWEN3_EXPERTS | {"mlp_only_layers": [0]},
    "gpt-oss": _LLAMA
    | _EXPERTS
    | {
        "model_type": "gpt_oss",
        "head_dim": 16,
        "sliding_window": 5,
        "swiglu_limit": 2.0,
        "rope_scaling": YARN | {"truncate": False, "beta_fast": 3.0},
    },
    "lfm2": _LLAMA
    | {"model_type": "lfm2", "full_attn_idxs": [1], "norm_eps": 1e-2, "block_multiple_of": 32},
    "nemotron": _NEMOTRON | {"hybrid_override_pattern": "M-*", "mlp_bias": True},
    "nemotron-experts": _NEMOTRON
    | {
        "hybrid_override_pattern": "*EM",
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 64,
        "moe_latent_size": 64,
    },
    "phi3": _LLAMA
    | {
        "model_type": "phi3",
        "pad_token_id": 0,
        "sliding_window": 7,
        "partial_rotary_factor": 0.75,
        "max_position_embeddings": 128,
        "original_max_position_embeddings": 16,
        "rope_scaling": {"type": "su", "short_factor": [1, 1.5, 2], "long_factor": [2, 3, 7.5]},
    },
    "smollm3": _LLAMA | {"model_type": "smollm3", "pad_token_id": 0, "num_hidden_layers": 4},
    "mixtral": _LLAMA
    | _EXPERTS
    | {
        "model_type": "mixtral",
        "rope_scaling": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2.0},
    },
}


def draw(name, shape):
    """Far from the stock initial values, whose ones and tiny matrices would hide mix-ups."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    mean = 1 if re.search("norm|scal[ae]", name) else -2 if "dt_bias" in name else 0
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


def adapter(model, targets="all-linear", rank=3, **settings):
    """One that changes the model, as a new one does not. Its values follow from their names."""
    lora = jax.eval_shape(
        lambda: jaxops.LoRA.create(jax.random.key(0), model, rank, 2, targets, **settings)
    )
    return jax.tree.map_with_path(lambda path, x: draw(str(path), x.shape) / 2, lora)
