"""Describes a model that came from another kind of file in GGUF's terms."""

import warnings
from typing import Any, NoReturn

import numpy as np

from jaxops._files import tensors
from jaxops._files.gguf import token_ids, vocabulary
from jaxops._files.gguf.container import Container, Value
from jaxops._files.tensors import Tensor
from jaxops._models.config import AttentionConfig, Config, MambaConfig
from jaxops._models.gguf import rotary
from jaxops._models.gguf.config import MULTIPLIERS
from jaxops._models.source import Source

_MAX_CONTEXT = 1 << 20


def describe(source: Source, name: str) -> Container:
    """Refuses a model that llama.cpp would run wrongly, or not at all."""
    config = source.config
    attention = next((x for x in config.mixers if isinstance(x, AttentionConfig)), None)
    mamba = next((x for x in config.mixers if isinstance(x, MambaConfig)), None)
    architecture = _architecture(config, is_hybrid=mamba is not None)
    stored = rotary.reordered(config, source.tensors, to_gguf=True)

    keys = _common(config) | _window(config)
    if attention:
        keys |= _attention(config, attention, stored)
    if mamba:
        keys |= _mamba(config, mamba, stored)
    if architecture.startswith("granite"):
        keys |= {key: getattr(config, name) for name, key in MULTIPLIERS.items()}
        keys["rope.scaling.finetuned"] = np.bool(bool(attention and attention.frequencies))

    metadata = {"general.architecture": architecture, "general.name": name}
    metadata |= {f"{architecture}.{key}": value for key, value in keys.items()}
    typed = {key: _typed(value) for key, value in metadata.items()}
    tokens = vocabulary.describe(source.tokenizer, config.vocab_size)
    rules = token_ids.describe_rules(
        config.end_tokens,
        config.suppressed_tokens,
        config.vocab_size,
        Container(tokens, {}).fields("the tokenizer"),
    )
    return Container(typed | tokens | rules, stored)


def _architecture(config: Config, is_hybrid: bool) -> str:
    if config.model_type != "granitemoehybrid":
        return "llama" if config.model_type == "mistral" else config.model_type
    return "granitehybrid" if is_hybrid else "granitemoe" if config.experts else "granite"


def _typed(value: Any) -> Value:
    return {int: np.uint32, float: np.float32}.get(type(value), lambda same: same)(value)


def _refuse(trait: str) -> NoReturn:
    raise ValueError(f"llama.cpp cannot run a model of this family with {trait}")


def _window(config: Config) -> dict[str, Any]:
    windows = [x.window if isinstance(x, AttentionConfig) else None for x in config.mixers]
    window = min(filter(None, windows), default=None)
    if window is None:
        return {}
    keys = {
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": np.array(list(map(bool, windows))),
    }
    if window >= min(config.context_size, _MAX_CONTEXT):
        return keys
    warnings.warn(
        f"llama.cpp applies no sliding window here, so the context size becomes its {window}",
        stacklevel=1,
    )
    return keys | {"context_length": window}


def _common(config: Config) -> dict[str, Any]:
    keys = {
        "vocab_size": config.vocab_size,
        "context_length": min(config.context_size, _MAX_CONTEXT),
        "embedding_length": config.hidden_size,
        "block_count": len(config.mixers),
        "feed_forward_length": config.mlp_size,
        "attention.head_count": 0,
        "attention.layer_norm_rms_epsilon": config.norm_eps,
    }
    if config.experts:
        keys |= {
            "expert_count": config.experts.count,
            "expert_used_count": config.experts.active,
            "feed_forward_length": config.experts.size,
            "expert_shared_feed_forward_length": config.mlp_size,
        }
    return keys


def _attention(config: Config, mixer: AttentionConfig, stored: dict[str, Tensor]) -> dict[str, Any]:
    """Adds RoPE's divisors to `stored`, if there are any."""
    is_qwen = config.model_type.startswith("qwen")
    if is_qwen and mixer.output_bias:
        _refuse("a bias on attention's output")
    if config.experts and not mixer.frequencies and len(set(config.mixers)) == 1:
        _refuse("experts, but neither Mamba layers nor RoPE")
    if config.model_type == "qwen2" and mixer.widths[0] != config.hidden_size:
        _refuse("heads that do not add up to its width")
    keys: dict[str, Any] = {
        "attention.head_count": mixer.heads,
        "attention.head_count_kv": mixer.kv_heads,
        "attention.key_length": mixer.head_dim,
        "attention.value_length": mixer.head_dim,
    }
    if config.model_type.startswith("granite"):
        keys["attention.scale"] = mixer.scale
    if mixer.frequencies:
        rope, divisors = rotary.describe(mixer.frequencies)
        keys |= {f"rope.{key}": value for key, value in rope.items()}
        if divisors and is_qwen:
            _refuse("the RoPE kind 'llama3'")
        if divisors:
            stored[rotary.DIVISORS] = divisors
    return keys


def _mamba(config: Config, mixer: MambaConfig, stored: dict[str, Tensor]) -> dict[str, Any]:
    """Adds the convolution's bias to `stored`, if llama.cpp needs one."""
    if mixer.bias:
        _refuse("biases on Mamba's projections")
    if mixer.dt_limit:
        _refuse("a time_step_limit")
    keys: dict[str, Any] = {
        "ssm.conv_kernel": mixer.conv_width,
        "ssm.inner_size": mixer.inner_size,
        "ssm.state_size": mixer.state_size,
        "ssm.group_count": mixer.groups,
        "ssm.time_step_rank": mixer.heads,
    }
    if config.model_type == "mamba2":
        zeros = tensors.computed((mixer.conv_channels,), lambda: np.zeros(mixer.conv_channels))
        for index in range(len(config.mixers)):
            stored.setdefault(f"blk.{index}.ssm_conv1d.bias", zeros)
        # Some releases of llama.cpp look for the number of heads under this key.
        return keys | {"attention.head_count": mixer.heads}
    if mixer.inner_size != 2 * config.hidden_size:
        _refuse("a mamba_expand other than 2")
    kv_heads = [x.kv_heads if isinstance(x, AttentionConfig) else 0 for x in config.mixers]
    return keys | {"attention.head_count_kv": np.array(kv_heads, np.int32)}
