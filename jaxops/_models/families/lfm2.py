"""LFM2: short convolutions, and attention in a few layers."""

from jaxops._models.blocks import ShortConv
from jaxops._models.families import (
    Config,
    Description,
    Family,
    GgufKeys,
    JsonDescription,
    JsonKeys,
    qwen3,
)
from jaxops._models.huggingface.keys import FULL

_LAST_NORM = "token_embd_norm"


def _mlp_size(keys: JsonKeys) -> int:
    size = keys.count("block_ff_dim", keys.get("intermediate_size"))
    if not keys.flag("block_auto_adjust_ff_dim", True):
        return size
    if keys.get("block_ffn_dim_multiplier") is None:
        return 2 * size // 3
    size = int(2 * size // 3 * keys.positive("block_ffn_dim_multiplier"))
    return size + -size % keys.count("block_multiple_of", 256)


class Lfm2(Family):
    model_types = ["lfm2"]
    architectures = ["lfm2"]
    class_name = "Lfm2ForCausalLM"
    defaults = {
        "max_position_embeddings": 128000, "eos_token_id": 2, "num_key_value_heads": 8,
        "default_theta": 1e6, "tie_word_embeddings": True, "block_ffn_dim_multiplier": 1.0,
    }  # fmt: skip
    names = {
        **qwen3.Qwen3.names,
        **{f"shortconv.{x}": f"conv.{x}.*" for x in ("in_proj", "conv", "out_proj")},
        **{f"attn_{x}_norm": f"self_attn.{x}_layernorm.*" for x in "qk"},
        **{f"ffn_{x}": f"feed_forward.w{n}.*" for n, x in enumerate(["gate", "down", "up"], 1)},
        "attn_norm": "operator_norm.*",
        "attn_output": "self_attn.out_proj.*",
        "ffn_norm": "ffn_norm.*",
        _LAST_NORM: "model.embedding_norm.*",
    }
    reorders_heads = has_rope_tensors = has_old_nvfp4 = False

    def from_json(self, keys: JsonKeys) -> Config:
        tied = keys.flag("tie_embedding", keys.flag("tie_word_embeddings"))
        keys = keys.changed(rms_norm_eps=keys.positive("norm_eps", 1e-5))
        layers = range(keys.layer_count)
        full = set(keys.items("full_attn_idxs", int, default=list(layers)))
        kinds = keys.layer_types([FULL if index in full else "conv" for index in layers], "conv")
        sizes = keys.count("hidden_size"), keys.count("conv_L_cache", 3)
        conv = ShortConv(keys.norm("attn_norm"), *sizes, keys.flag("conv_bias"))
        blocks = [keys.attention(head_norms=True) if kind == FULL else conv for kind in kinds]
        return keys.config(blocks, keys.mlp(_mlp_size(keys)), norm=keys.norm(_LAST_NORM), tied=tied)

    def from_gguf(self, keys: GgufKeys) -> Config:
        sizes = keys.count("embedding_length"), keys.count("shortconv.l_cache")
        conv = ShortConv(keys.norm("attn_norm"), *sizes)
        blocks = keys.attentions(conv, keys.windows(), head_norms=True)
        return keys.config(blocks, keys.mlp(), norm=keys.norm(_LAST_NORM))

    def to_gguf(self, file: Description) -> None:
        conv = file.config.first(ShortConv)
        if not conv or conv.bias:
            file.refuse("no convolutions, or biases in them")
        file.keys["shortconv.l_cache"] = conv.conv_width
        file.list_kv_heads()

    def to_json(self, file: JsonDescription) -> None:
        file.list_layers("conv")
        file.rename(rms_norm_eps="norm_eps")
        file.keys["block_auto_adjust_ff_dim"] = False
        if conv := file.config.first(ShortConv):
            file.keys |= {"conv_L_cache": conv.conv_width, "conv_bias": conv.bias}
