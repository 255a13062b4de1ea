"""SmolLM3: a Llama in which some layers have no positions."""

import dataclasses
from collections.abc import Sequence

from jaxops._models.blocks import Attention
from jaxops._models.families import Config, GgufKeys, JsonDescription, JsonKeys, llama, qwen2
from jaxops._models.huggingface.keys import FULL, SLIDING

_PERIOD = 4  # llama.cpp knows no other.


def _with_rope_where(blocks: list[Attention], flags: Sequence[int]) -> list[Attention]:
    pairs = zip(blocks, flags, strict=False)
    return [
        block if has_rope else dataclasses.replace(block, rope=None) for block, has_rope in pairs
    ]


def _periodic(period: int, count: int) -> list[int]:
    return [(index + 1) % period for index in range(count)]


class SmolLM3(llama.Llama):
    model_types = ["smollm3"]
    architectures = ["smollm3"]
    class_name = "SmolLM3ForCausalLM"
    defaults = {
        "max_position_embeddings": 32768,
        "eos_token_id": 128001,
        "num_key_value_heads": 4,
        "default_theta": 2e6,
        "tie_word_embeddings": True,
    }
    has_rope_tensors = has_old_nvfp4 = False

    def from_json(self, keys: JsonKeys) -> Config:
        usual = _periodic(keys.count("no_rope_layer_interval", _PERIOD), keys.layer_count)
        flags = keys.items("no_rope_layers", int, bool, default=usual)  # 0 where there is none.
        if len(flags) < len(usual):
            keys.refuse("no_rope_layers", f"a list of {len(usual)} flags")
        if keys.flag("use_sliding_window") and keys.get("sliding_window") is not None:
            kinds = [FULL if has_rope else SLIDING for has_rope in flags[: len(usual)]]
            keys = keys.changed(layer_types=keys.get("layer_types", kinds))
        blocks = keys.attentions(
            0 if keys.flag("use_sliding_window") else None, **llama.biases(keys)
        )
        return keys.config(_with_rope_where(blocks, flags), keys.mlp(bias=keys.flag("mlp_bias")))

    def from_gguf(self, keys: GgufKeys) -> Config:
        flags = _periodic(_PERIOD, keys.layer_count)
        keys.fields.expect(keys.key("attention.rope_pattern"), list(map(bool, flags)))
        return keys.config(_with_rope_where(keys.attentions(), flags), keys.mlp())

    def to_json(self, file: JsonDescription) -> None:
        qwen2.describe_windows(file)
        file.keys["no_rope_layers"] = [int(bool(x.rope)) for x in file.blocks(Attention)]
