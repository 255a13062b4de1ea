"""Mistral: a Llama with a sliding window and no biases. GGUF stores it as a Llama."""

from jaxops._models.blocks import Attention
from jaxops._models.families import Config, Description, JsonDescription, JsonKeys
from jaxops._models.families.llama import Llama


class Mistral(Llama):
    model_types = ["mistral", "ministral"]  # The second is its name with `layer_types`.
    class_name = "MistralForCausalLM"
    defaults = {
        "max_position_embeddings": 131072,
        "eos_token_id": 2,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def from_json(self, keys: JsonKeys) -> Config:
        return keys.config(keys.attentions(first_sliding=0), keys.mlp())

    def to_gguf(self, file: Description) -> None:
        file.keep_within_windows()
        file.architecture = "llama"

    def to_json(self, file: JsonDescription) -> None:
        if len({block.window for block in file.blocks(Attention)}) > 1:
            file.list_layers()
            file.keys |= {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}
