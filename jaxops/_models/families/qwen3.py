"""Qwen3: Qwen2's windows, with a norm on each query and key head in place of its biases."""

from jaxops._models.families import (
    Config,
    Description,
    Family,
    GgufKeys,
    JsonDescription,
    JsonKeys,
    llama,
    qwen2,
)


class Qwen3(Family):
    model_types = ["qwen3"]
    architectures = ["qwen3"]
    class_name = "Qwen3ForCausalLM"
    defaults = {**qwen2.Qwen2.defaults, "head_dim": 128}
    names = {
        **llama.Llama.names,
        "attn_q_norm": "self_attn.q_norm.*",
        "attn_k_norm": "self_attn.k_norm.*",
    }
    reorders_heads = has_rope_tensors = False

    def from_json(self, keys: JsonKeys) -> Config:
        traits = llama.biases(keys) | {"head_norms": True}
        return keys.config(keys.attentions(qwen2.first_sliding(keys), **traits), keys.mlp())

    def from_gguf(self, keys: GgufKeys) -> Config:
        return keys.config(keys.attentions(head_norms=True), keys.mlp())

    def to_gguf(self, file: Description) -> None:
        file.keep_within_windows()
        if file.attention and file.attention.output_bias:
            file.refuse("a bias on attention's output")

    def to_json(self, file: JsonDescription) -> None:
        qwen2.describe_windows(file)
