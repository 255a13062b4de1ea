"""Llama, and the many models that have its shape, such as SmolLM2."""

from typing import Any

from jaxops._models.blocks import Attention, Experts
from jaxops._models.families import (
    Config,
    Family,
    GgufKeys,
    JsonKeys,
    of_model_type,
)


def biases(keys: JsonKeys) -> dict[str, Any]:
    """Attention's, for which one key stands."""
    return dict.fromkeys(["input_bias", "output_bias"], keys.flag("attention_bias"))


class Llama(Family):
    model_types = ["llama"]
    architectures = ["llama"]
    class_name = "LlamaForCausalLM"
    defaults = {"max_position_embeddings": 2048, "eos_token_id": 2}
    names = {
        "token_embd": "model.embed_tokens.*",
        "attn_norm": "input_layernorm.*",
        "attn_q": "self_attn.q_proj.*",
        "attn_k": "self_attn.k_proj.*",
        "attn_v": "self_attn.v_proj.*",
        "attn_output": "self_attn.o_proj.*",
        "ffn_norm": "post_attention_layernorm.*",
        "ffn_gate": "mlp.gate_proj.*",
        "ffn_up": "mlp.up_proj.*",
        "ffn_down": "mlp.down_proj.*",
        "output_norm": "model.norm.*",
        "output": "lm_head.*",
    }

    def from_json(self, keys: JsonKeys) -> Config:
        return keys.config(keys.attentions(**biases(keys)), keys.mlp(bias=keys.flag("mlp_bias")))

    def from_gguf(self, keys: GgufKeys) -> Config:
        return keys.config(keys.attentions(), keys.mlp_or_experts())

    def in_transformers(self, config: Config) -> Family:
        if type(self) is not Llama:
            return self
        if config.first(Experts):
            return of_model_type("mixtral")
        has_window = any(block and block.window for block in config.each(Attention))
        return of_model_type("mistral") if has_window else self

    def is_70b(self, layers: int, heads_per_kv_head: int) -> bool:
        return layers == 80 and heads_per_kv_head > 1
