"""Qwen3 with experts, in all layers or in some."""

from jaxops._models.blocks import Experts
from jaxops._models.families import (
    Config,
    Description,
    GgufKeys,
    JsonDescription,
    JsonKeys,
    expert_names,
    llama,
)
from jaxops._models.families.qwen3 import Qwen3

NAMES = {"ffn_gate_inp": "mlp.gate.*", **expert_names("mlp.experts")}


class Qwen3Moe(Qwen3):
    model_types = ["qwen3_moe"]
    architectures = ["qwen3moe"]
    class_name = "Qwen3MoeForCausalLM"
    defaults = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    }
    json_limits = {**Qwen3.json_limits, "layer_types": ()}
    names = {**Qwen3.names, **NAMES}

    def from_json(self, keys: JsonKeys) -> Config:
        first_sliding = 0 if keys.flag("use_sliding_window") else None
        blocks = keys.attentions(first_sliding, head_norms=True, **llama.biases(keys))
        router = keys.router(normalized=keys.flag("norm_topk_prob"))
        experts = keys.experts("moe_intermediate_size", router=router)
        dense = set(keys.items("mlp_only_layers", int, default=[]))
        step, layers = keys.count("decoder_sparse_step", 1), range(keys.layer_count)
        mlps = [keys.mlp() if i in dense or (i + 1) % step else experts for i in layers]
        return keys.config(blocks, mlps)

    def from_gguf(self, keys: GgufKeys) -> Config:
        return keys.config(keys.attentions(head_norms=True), keys.experts())

    def to_gguf(self, file: Description) -> None:
        super().to_gguf(file)
        if not all(file.config.each(Experts)):
            file.refuse("layers that have no experts")

    def to_json(self, file: JsonDescription) -> None:
        experts = file.config.each(Experts)
        file.keys |= {
            "use_sliding_window": file.keys["sliding_window"] is not None,
            "norm_topk_prob": bool(file.experts and file.experts.router.normalized),
            "mlp_only_layers": [index for index, block in enumerate(experts) if not block],
        }
