"""Reads `config.json`, in the spellings of transformers 4 and 5."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from jaxops._files.fields import MAX_HEAD_DIM, MAX_LAYERS, Fields
from jaxops._files.huggingface import generation, layout
from jaxops._models.config import AttentionConfig, Config, ExpertsConfig, MambaConfig
from jaxops._models.huggingface import rotary

_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_LLAMA = {"max_position_embeddings": 2048, "eos_token_id": 2}
# The supported families, with what transformers takes for a key that the file leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "mistral": {
        "max_position_embeddings": 131072,
        "eos_token_id": 2,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "granite": _LLAMA,
    "granitemoehybrid": _LLAMA | {"num_local_experts": 8},
    "mamba2": {"eos_token_id": 2},
}
# What transformers or llama.cpp's converter reads for any family, with the values that do nothing.
_NOT_IMPLEMENTED = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "attention_chunk_size": (),
    "kv_sharing_modes": (),
    "per_layer_config": ({},),
    "transformers_weights": (),
}
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_NVFP4_METHODS = ("NVFP4", "W4A16_NVFP4", "nvfp4-pack-quantized")
_OLD_LAYER_TYPES = {"attention": "full_attention", "mamba": "linear_attention"}


def read(folder: Path) -> Config:
    for name, problem in layout.REFUSED.items():
        if (folder / name).exists():
            raise ValueError(f"{folder} has {name}: {problem}")
    fields = Fields.read(folder / "config.json")
    family = fields.get("model_type")
    if not isinstance(family, str):
        fields.refuse("model_type", "a name")
    family = "mistral" if family == "ministral" else family  # Its name with `layer_types`.
    if family not in _DEFAULTS:
        raise ValueError(
            f"the architecture {family!r:.80} is not supported; these are: {', '.join(_DEFAULTS)}"
        )
    _check_quantization(fields, Fields.read(folder / "hf_quant_config.json", optional=True))
    if fields.get("hidden_act", "silu") not in ("silu", "swish"):
        fields.refuse("hidden_act", "silu")
    for key, harmless in _NOT_IMPLEMENTED.items():
        fields.expect(key, *harmless)

    fields = fields.with_defaults(_DEFAULTS[family])
    layers = fields.count("num_hidden_layers", most=MAX_LAYERS)
    settings = (
        _mamba2(fields, layers) if family == "mamba2" else _transformer(fields, family, layers)
    )
    return Config(
        model_type=family,
        vocab_size=fields.count("vocab_size"),
        hidden_size=fields.count("hidden_size"),
        tied=fields.flag("tie_word_embeddings"),
        **settings | generation.listed_tokens(folder, fields),
    )


def _check_quantization(fields: Fields, modelopt: Fields) -> None:
    """Only NVFP4 is supported. Each tensor shows for itself whether it is in that format."""
    for section in (fields.section("quantization_config"), modelopt.section("quantization")):
        method = section.get("quant_algo") or section.get("format") or section.get("quant_method")
        if section.values and method not in _NVFP4_METHODS:
            raise ValueError(f"checkpoints quantised with {method!r:.80} are not supported")
        if section.get("transform_config"):
            section.refuse("transform_config", "empty")


def _transformer(fields: Fields, family: str, layers: int) -> dict[str, Any]:
    kinds = _layer_types(fields, family, layers)
    mixers = {
        kind: _granite_mamba(fields)
        if kind == "linear_attention"
        else _attention(fields, family, sliding=kind == "sliding_attention")
        for kind in dict.fromkeys(kinds)
    }
    settings: dict[str, Any] = {
        "mixers": tuple(mixers[kind] for kind in kinds),
        "context_size": fields.count("max_position_embeddings"),
        "norm_eps": fields.positive("rms_norm_eps", 1e-6),
    }
    if family.startswith("granite"):
        for key in ("embedding_multiplier", "residual_multiplier", "logits_scaling"):
            settings[key] = fields.positive(key, 1.0)
    if family != "granitemoehybrid":
        settings["mlp_size"] = fields.count("intermediate_size")
        settings["mlp_bias"] = family in ("llama", "granite") and fields.flag("mlp_bias")
        return settings
    settings["mlp_size"] = fields.count("shared_intermediate_size", 1024)
    if experts := fields.count("num_local_experts", 0, least=0):
        active = fields.count("num_experts_per_tok", 2)
        settings["experts"] = ExpertsConfig(experts, active, fields.count("intermediate_size"))
    return settings


def _layer_types(fields: Fields, family: str, layers: int) -> list[str]:
    if family == "granitemoehybrid":
        return _listed_types(fields, ["linear_attention"] * layers, "linear_attention")
    is_qwen = family.startswith("qwen")
    has_window = fields.get("sliding_window") is not None and (
        fields.flag("use_sliding_window") if is_qwen else family == "mistral"
    )
    if not has_window:
        return _listed_types(fields, ["full_attention"] * layers, "full_attention")
    full = fields.count("max_window_layers", least=0) if is_qwen else 0
    kinds = ["full_attention" if i < full else "sliding_attention" for i in range(layers)]
    return _listed_types(fields, kinds, "sliding_attention")


def _listed_types(fields: Fields, default: list[str], other: str) -> list[str]:
    """The file's own list of layers, each of which has full attention or is the `other` kind."""
    key = "layer_types" if fields.get("layers_block_type") is None else "layers_block_type"
    listed = fields.get(key, default)
    if not isinstance(listed, list) or len(listed) != len(default):
        fields.refuse(key, f"a list of {len(default)} names")
    kinds = [_OLD_LAYER_TYPES.get(str(kind), str(kind)) for kind in listed]
    for kind in kinds:
        if kind not in ("full_attention", other):
            raise ValueError(
                f"{fields.origin}: {key} has the type {kind!r:.80}, which is not supported here"
            )
    return kinds


def _attention(fields: Fields, family: str, sliding: bool) -> AttentionConfig:
    heads = fields.count("num_attention_heads")
    head_dim = fields.count("head_dim", fields.count("hidden_size") // heads, most=MAX_HEAD_DIM)
    is_granite = family.startswith("granite")
    has_rope = family != "granitemoehybrid" or fields.get("position_embedding_type") == "rope"
    bias = family not in ("mistral", "qwen2") and fields.flag("attention_bias")
    return AttentionConfig(
        heads=heads,
        kv_heads=fields.count("num_key_value_heads", heads),
        head_dim=head_dim,
        scale=fields.positive("attention_multiplier", 1.0) if is_granite else head_dim**-0.5,
        frequencies=rotary.frequencies(fields, head_dim) if has_rope else (),
        window=fields.count("sliding_window") if sliding else None,
        head_norms=family == "qwen3",
        input_bias=bias or family == "qwen2",
        output_bias=bias,
    )


def _granite_mamba(fields: Fields) -> MambaConfig:
    heads = fields.count("mamba_n_heads", 128)
    head_dim, rest = divmod(fields.count("mamba_expand", 2) * fields.count("hidden_size"), heads)
    if rest:
        raise ValueError(f"{fields.origin}: {heads} Mamba heads do not divide its inner size")
    if fields.get("mamba_d_head", "auto") not in ("auto", head_dim):
        fields.refuse("mamba_d_head", f"mamba_expand * hidden_size / mamba_n_heads = {head_dim}")
    return MambaConfig(
        heads=heads,
        head_dim=head_dim,
        state_size=fields.count("mamba_d_state", 256),
        groups=fields.count("mamba_n_groups", 1),
        conv_width=fields.count("mamba_d_conv", 4),
        dt_limit=_dt_limit(fields),
        conv_bias=fields.flag("mamba_conv_bias", True),
        bias=fields.flag("mamba_proj_bias"),
    )


def _mamba2(fields: Fields, layers: int) -> dict[str, Any]:
    mixer = MambaConfig(
        heads=fields.count("num_heads", 128),
        head_dim=fields.count("head_dim", 64),
        state_size=fields.count("state_size", 128),
        groups=fields.count("n_groups", 8),
        conv_width=fields.count("conv_kernel", 4),
        dt_limit=_dt_limit(fields),
        conv_bias=fields.flag("use_conv_bias", True),
        bias=fields.flag("use_bias"),
    )
    return {
        "mixers": (mixer,) * layers,
        "context_size": 2**31 - 1,  # It has no positions, and its state does not grow.
        "mlp_size": 0,
        "norm_eps": fields.positive("layer_norm_epsilon", 1e-5),
    }


def _dt_limit(fields: Fields) -> tuple[float, float] | None:
    limits = fields.items("time_step_limit", float, int, default=[0.0, math.inf])
    if len(limits) != 2 or not max(limits[0], 0) <= limits[1]:
        fields.refuse("time_step_limit", "a lower and an upper limit")
    low, high = (float(min(max(limit, 0), _FLOAT32_MAX)) for limit in limits)
    # A softplus is within the usual limit already.
    return None if (low, high) == (0, _FLOAT32_MAX) else (low, high)
