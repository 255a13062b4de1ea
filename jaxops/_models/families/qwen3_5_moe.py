"""Qwen 3.5 with experts, and a gated one that all tokens share."""

from jaxops._models.blocks import MLP
from jaxops._models.families import GgufKeys, JsonKeys, qwen3_moe
from jaxops._models.families.qwen3_5 import Qwen35


class Qwen35Moe(Qwen35):
    model_types = ["qwen3_5_moe_text", "qwen3_5_moe"]
    architectures = ["qwen35moe"]
    class_name = "Qwen3_5MoeForCausalLM"
    defaults = {
        **Qwen35.defaults,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    }
    names = {
        **Qwen35.names,
        **qwen3_moe.NAMES,
        **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj.*" for x in ("gate", "up", "down")},
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate.*",
    }

    def mlp(self, keys: JsonKeys | GgufKeys) -> MLP:
        norm = keys.norm("post_attention_norm")
        if isinstance(keys, GgufKeys):
            return keys.experts(norm=norm, shared_gate=True)
        size = keys.count("shared_expert_intermediate_size")
        return keys.experts("moe_intermediate_size", norm=norm, shared_size=size, shared_gate=True)
