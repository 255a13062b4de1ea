"""Gemma 3's text: norms on both sides of each block, and mostly layers with a window."""

import dataclasses
from typing import Any

from jaxops._models.blocks import Attention, Rope
from jaxops._models.families import (
    Config,
    Description,
    Family,
    GgufKeys,
    JsonDescription,
    JsonKeys,
    llama,
    qwen3,
    with_one_added,
)
from jaxops._models.huggingface import rope
from jaxops._models.huggingface.keys import FULL, SLIDING

PERIOD, GELU, CAP = 6, "gelu_pytorch_tanh", "final_logit_softcapping"


def attention_traits(keys: JsonKeys | GgufKeys) -> dict[str, Any]:
    return {"head_norms": True, "post_norm": keys.norm("post_attention_norm")}


def mlp_traits(keys: JsonKeys | GgufKeys) -> dict[str, Any]:
    return {"activation": "gelu_tanh", "post_norm": keys.norm("post_ffw_norm")}


def scaled(config: Config, cap: float) -> Config:
    scale = config.hidden_size**0.5
    return dataclasses.replace(config, embedding_multiplier=scale, logits_softcap=cap or None)


def of_type(keys: JsonKeys, kind: str) -> JsonKeys:
    """As the layers of one type see the keys."""
    ropes = keys.section("rope_parameters")
    if not ropes.values.keys() <= {FULL, SLIDING}:
        keys.refuse("rope_parameters", "given for each type of layer")
    own = ropes.section(kind).values | (keys.section("rope_scaling").values if kind == FULL else {})
    theta = keys.get("rope_theta", 1e6) if kind == FULL else keys.get("rope_local_base_freq", 1e4)
    return keys.changed(rope_parameters=own, rope_scaling=None, rope_theta=theta)


def window(keys: JsonKeys, kind: str) -> int | None:
    return keys.count("sliding_window") if kind == SLIDING else None


def with_local_rope(keys: GgufKeys, block: Attention) -> Attention:
    local = Rope(block.head_dim, keys.scale("rope.freq_base_swa", 1e4))
    return dataclasses.replace(block, rope=local) if block.window else block


def describe_local_rope(file: Description) -> None:
    for block in filter(None, file.config.each(Attention)):
        if block.window and block.rope:
            file.keys["rope.freq_base_swa"] = block.rope.base


class Gemma3(Family):
    model_types = ["gemma3_text", "gemma3"]
    architectures = ["gemma3"]
    class_name = "Gemma3ForCausalLM"
    defaults = {
        "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "eos_token_id": 1,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 4096,
        "max_position_embeddings": 131072, "tie_word_embeddings": True,
    }  # fmt: skip
    activations = [GELU, "gelu"]  # Old files have the second, which transformers does not read.
    json_limits = {**Family.json_limits, "hidden_activation": (GELU,), "attn_logit_softcapping": ()}
    names = {
        **qwen3.Qwen3.names,
        "post_attention_norm": "post_attention_layernorm.*",
        "ffn_norm": "pre_feedforward_layernorm.*",
        "post_ffw_norm": "post_feedforward_layernorm.*",
    }
    module_beside_images = "model.language_model"
    reorders_heads = has_rope_tensors = has_old_nvfp4 = False

    def from_json(self, keys: JsonKeys) -> Config:
        traits = attention_traits(keys) | llama.biases(keys)
        traits["scale"] = keys.positive("query_pre_attn_scalar") ** -0.5
        kinds = keys.periodic(keys.count("sliding_window_pattern", PERIOD), SLIDING)
        each = {x: of_type(keys, x).attention(window=window(keys, x), **traits) for x in set(kinds)}
        config = keys.config([each[kind] for kind in kinds], keys.mlp(**mlp_traits(keys)))
        return scaled(with_one_added(config), keys.scale(CAP, 0))

    def from_gguf(self, keys: GgufKeys) -> Config:
        size = keys.head_dim
        if keys.layer_count == 62:  # Files have no scale, and this is how llama.cpp knows the 27B.
            size = keys.count("embedding_length") // keys.count("attention.head_count") or size
        blocks = keys.attentions(
            None, keys.windows(PERIOD), scale=size**-0.5, **attention_traits(keys)
        )
        blocks = [with_local_rope(keys, block) for block in blocks]
        config = keys.config(blocks, keys.mlp(**mlp_traits(keys)))
        return scaled(with_one_added(config), keys.scale(CAP, 0))

    def to_gguf(self, file: Description) -> None:
        file.give_period_of_windows()
        describe_local_rope(file)

    def to_json(self, file: JsonDescription) -> None:
        file.list_layers()
        file.keys["rope_parameters"] = {
            SLIDING if block.window else FULL: rope.describe(block.rope)
            for block in file.config.each(Attention)
            if block and block.rope
        }
        del file.keys["rope_theta"], file.keys["rope_scaling"]
        file.keys[CAP] = file.config.logits_softcap
        file.keys["sliding_window"] = file.keys["sliding_window"] or file.config.context_size
        file.keys["query_pre_attn_scalar"] = round(file.attention.scale**-2)
