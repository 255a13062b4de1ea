"""Granite 3: a Llama with four multipliers."""

from typing import Any

from jaxops._models.blocks import Attention, Block, Experts
from jaxops._models.families import (
    Config,
    Description,
    Family,
    GgufKeys,
    JsonDescription,
    JsonKeys,
    llama,
    of_model_type,
)

# By their names in `Config` and `config.json`, GGUF's keys.
_MULTIPLIERS = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
HAS_ROPE = "rope.scaling.finetuned"  # Only in Granite's files does it mean that.


def attention_traits(keys: JsonKeys) -> dict[str, Any]:
    return llama.biases(keys) | {"scale": keys.positive("attention_multiplier", 1.0)}


def multipliers(keys: JsonKeys) -> dict[str, Any]:
    return {name: keys.positive(name, 1.0) for name in _MULTIPLIERS}


class Granite(Family):
    model_types = ["granite"]
    architectures = ["granite"]
    class_name = "GraniteForCausalLM"
    defaults = llama.Llama.defaults
    names = llama.Llama.names
    has_old_nvfp4 = False

    def from_json(self, keys: JsonKeys) -> Config:
        attentions = keys.attentions(**attention_traits(keys))
        return keys.config(attentions, keys.mlp(bias=keys.flag("mlp_bias")), **multipliers(keys))

    def from_gguf(self, keys: GgufKeys, other: Block | None = None) -> Config:
        traits: dict[str, Any] = {}
        if keys.count("attention.head_count", least=0):
            traits["scale"] = keys.scale("attention.scale", keys.head_dim**-0.5)
        if not keys.flag(HAS_ROPE, True):
            traits["rope"] = None
        scales = {name: keys.scale(key, 1.0) for name, key in _MULTIPLIERS.items()}
        return keys.config(keys.attentions(other, **traits), keys.mlp_or_experts(), **scales)

    def to_gguf(self, file: Description) -> None:
        file.keys |= {key: getattr(file.config, name) for name, key in _MULTIPLIERS.items()}
        file.keys[HAS_ROPE] = bool(file.attention and file.attention.rope)
        if file.attention:
            file.keys["attention.scale"] = file.attention.scale

    def to_json(self, file: JsonDescription) -> None:
        file.keys |= {name: getattr(file.config, name) for name in _MULTIPLIERS}
        if file.attention:
            file.keys["attention_multiplier"] = file.attention.scale

    def in_transformers(self, config: Config) -> Family:
        attention = config.first(Attention)
        is_plain = attention and attention.rope and not config.first(Experts)
        return self if is_plain else of_model_type("granitemoehybrid")
