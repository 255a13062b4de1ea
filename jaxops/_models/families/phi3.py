"""Phi-3 and Phi-4: a Llama with stacked matrices, whose RoPE may turn a part of each head."""

from jaxops._models.families import (
    Config,
    Description,
    Family,
    GgufKeys,
    JsonDescription,
    JsonKeys,
    llama,
    without,
)


class Phi3(Family):
    model_types = ["phi3"]
    architectures = ["phi3"]
    class_name = "Phi3ForCausalLM"
    defaults = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "eos_token_id": 32000,
    }
    json_limits = {**Family.json_limits, "layer_types": ()}
    names = {
        **without(llama.Llama.names, "attn_q", "attn_k", "attn_v", "ffn_gate"),
        "attn_qkv": "self_attn.qkv_proj.*",
        "ffn_up": "mlp.gate_up_proj.*",
    }
    reorders_heads = has_old_nvfp4 = False

    def from_json(self, keys: JsonKeys) -> Config:
        for key in "rope_scaling", "rope_parameters":
            given = keys.section(key)
            kind = given.text("rope_type", given.text("type", "default"))
            if kind in ("su", "yarn"):  # Its older names.
                keys = keys.changed(**{key: given.values | {"rope_type": "longrope"}})
            elif kind not in ("default", "longrope"):
                keys.refuse(key, "of the kind 'longrope'")
        blocks = keys.attentions(first_sliding=0, rope=keys.rope(may_be_partial=True))
        return keys.config(blocks, keys.mlp(is_stacked=True))

    def from_gguf(self, keys: GgufKeys) -> Config:
        # The converter stores the model's window, though llama.cpp does not apply it.
        blocks = keys.attentions(windows=keys.windows(), rope=keys.rope(may_be_partial=True))
        return keys.config(blocks, keys.mlp(is_stacked=True))

    def to_gguf(self, file: Description) -> None:
        file.keep_within_windows()
        block = file.attention
        if block and block.heads * block.head_dim != file.config.hidden_size:
            file.refuse("heads that do not add up to its width")

    def to_json(self, file: JsonDescription) -> None:
        key, scaling = "original_max_position_embeddings", file.keys["rope_scaling"] or {}
        file.keys[key] = scaling.get(key, file.config.context_size)
