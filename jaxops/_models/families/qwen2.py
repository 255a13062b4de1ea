"""Qwen2: biases on queries, keys and values, and perhaps a sliding window in the later layers."""

from jaxops._models.families import Config, Description, JsonDescription, JsonKeys
from jaxops._models.families.llama import Llama


def first_sliding(keys: JsonKeys) -> int | None:
    return keys.count("max_window_layers", least=0) if keys.flag("use_sliding_window") else None


def describe_windows(file: JsonDescription) -> None:
    file.list_layers()
    file.keys["use_sliding_window"] = file.keys["sliding_window"] is not None


class Qwen2(Llama):
    model_types = ["qwen2"]
    architectures = ["qwen2"]
    class_name = "Qwen2ForCausalLM"
    defaults = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    reorders_heads = has_rope_tensors = has_old_nvfp4 = False

    def from_json(self, keys: JsonKeys) -> Config:
        return keys.config(keys.attentions(first_sliding(keys), input_bias=True), keys.mlp())

    def to_gguf(self, file: Description) -> None:
        file.keep_within_windows()
        block = file.attention
        if block and block.heads * block.head_dim != file.config.hidden_size:
            file.refuse("heads that do not add up to its width")

    def to_json(self, file: JsonDescription) -> None:
        describe_windows(file)

    def is_70b(self, layers: int, heads_per_kv_head: int) -> bool:
        return layers == 80
