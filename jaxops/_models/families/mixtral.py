"""Mixtral: Mistral with experts. GGUF stores it as a Llama."""

from jaxops._models.families import Config, JsonDescription, JsonKeys, expert_names, without
from jaxops._models.families.mistral import Mistral


class Mixtral(Mistral):
    model_types = ["mixtral"]
    class_name = "MixtralForCausalLM"
    defaults = {
        **without(Mistral.defaults, "sliding_window"),
        "rms_norm_eps": 1e-5,
        "default_theta": 1e6,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    }
    json_limits = {**Mistral.json_limits, "layer_types": ()}
    names = {
        **without(Mistral.names, "ffn_gate", "ffn_up", "ffn_down"),
        **expert_names("block_sparse_moe.experts", "w1 w3 w2"),
        "ffn_gate_inp": "block_sparse_moe.gate.* mlp.gate.*",
        "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
        "ffn_down_exps": "block_sparse_moe.experts.{}.w2.* mlp.experts.down_proj",
    }

    def from_json(self, keys: JsonKeys) -> Config:
        return keys.config(keys.attentions(first_sliding=0), keys.experts("intermediate_size"))

    def to_json(self, file: JsonDescription) -> None:
        file.rename(num_experts="num_local_experts", moe_intermediate_size="intermediate_size")
