"""Qwen 3.5: mostly Gated DeltaNet layers, and gated attention in the others."""

import numpy as np

from jaxops._files.fields import MAX_HEAD_DIM
from jaxops._models.blocks import MLP, DeltaNet
from jaxops._models.families import (
    Config,
    Description,
    Family,
    GgufKeys,
    JsonDescription,
    JsonKeys,
    llama,
    qwen3,
    with_one_added,
    without,
)
from jaxops._models.huggingface.keys import FULL, RECURRENT
from jaxops._models.parameters import Parameter, split_name

_PERIOD, _LISTED = "full_attention_interval", "attention.recurrent_layers"
_DELTA = {
    "attn_qkv": "in_proj_qkv.*", "attn_gate": "in_proj_z.*", "ssm_beta": "in_proj_b.*",
    "ssm_alpha": "in_proj_a.*", "ssm_conv1d": "conv1d.*", "ssm_dt": "dt_bias", "ssm_a": "A_log",
    "ssm_norm": "norm.*", "ssm_out": "out_proj.*",
}  # fmt: skip
_SIZES = {  # In the order of DeltaNet's fields.
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
}  # fmt: skip
_GGUF_SIZES = "group_count", "time_step_rank", "state_size", "state_size", "conv_kernel"


def _sizes(delta: DeltaNet) -> tuple[int, ...]:
    return delta.key_heads, delta.heads, delta.key_dim, delta.value_dim, delta.conv_width


class Qwen35(Family):
    model_types = ["qwen3_5_text", "qwen3_5"]
    architectures = ["qwen35"]
    class_name = "Qwen3_5ForCausalLM"
    defaults = {
        "max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": 256,
        "partial_rotary_factor": 0.25, **_SIZES,
    }  # fmt: skip
    gguf_limits = without(Family.gguf_limits, "nextn")
    names = {
        **qwen3.Qwen3.names,
        **{name: f"linear_attn.{leaf}" for name, leaf in _DELTA.items()},
        "post_attention_norm": "post_attention_layernorm.*",
    }
    reorders_heads = has_rope_tensors = False

    def mlp(self, keys: JsonKeys | GgufKeys) -> MLP:
        return keys.mlp(norm=keys.norm("post_attention_norm"))

    def from_json(self, keys: JsonKeys) -> Config:
        sizes = (keys.count(key, most=MAX_HEAD_DIM) for key in _SIZES)
        delta = DeltaNet(keys.norm("attn_norm"), *sizes)
        rope = keys.rope(may_be_partial=True)
        attention = keys.attention(rope=rope, head_norms=True, gated=True, **llama.biases(keys))
        kinds = keys.periodic(keys.count(_PERIOD, 4), RECURRENT)
        blocks = [attention if x == FULL else delta for x in kinds]
        return with_one_added(keys.config(blocks, self.mlp(keys)))

    def from_gguf(self, keys: GgufKeys) -> Config:
        sizes = (keys.count(f"ssm.{key}", most=MAX_HEAD_DIM) for key in _GGUF_SIZES)
        delta, period = DeltaNet(keys.norm("attn_norm"), *sizes), keys.count(_PERIOD, 4)
        blocks = keys.attentions(rope=keys.rope(may_be_partial=True), head_norms=True, gated=True)
        recurs = [(index + 1) % period for index in range(len(blocks))]
        recurs = recurs if keys.fields.get(keys.key(_LISTED)) is None else keys.each(_LISTED)
        blocks = [delta if flag else x for x, flag in zip(blocks, recurs, strict=True)]
        return with_one_added(keys.config(blocks, self.mlp(keys)))

    def to_gguf(self, file: Description) -> None:
        delta, block = file.config.first(DeltaNet), file.attention
        if not (delta and block and block.rope) or delta.key_dim != delta.value_dim:
            file.refuse("only one kind of layer, or keys and values of two sizes in the delta rule")
        file.keys |= {f"ssm.{key}": n for key, n in zip(_GGUF_SIZES, _sizes(delta), strict=True)}
        file.keys["ssm.inner_size"] = delta.heads * delta.value_dim
        file.keys[_LISTED] = file.each(DeltaNet, bool) > 0
        file.keys[_PERIOD] = int(file.keys[_LISTED].argmin()) + 1  # For older releases.
        # The pairs are dealt in turn to three axes of an image. Text has one position on all.
        shares = [len(range(axis, block.rope.channels // 2, 3)) for axis in range(3)]
        file.keys["rope.dimension_sections"] = np.array([*shares, 0], np.int32)

    def to_json(self, file: JsonDescription) -> None:
        file.list_layers(RECURRENT)
        if delta := file.config.first(DeltaNet):
            file.keys |= dict(zip(_SIZES, _sizes(delta), strict=True))
        if file.experts:
            file.keys["shared_expert_intermediate_size"] = file.experts.shared_size

    def order(self, config: Config, parameter: Parameter) -> tuple[int, np.ndarray] | None:
        leaf, delta = split_name(parameter.name)[1].partition(".")[0], config.first(DeltaNet)
        if not delta or leaf not in _DELTA or leaf == "ssm_norm" or delta.heads == delta.key_heads:
            return None
        axis = -1 if leaf == "ssm_out" else -len(parameter.shape)
        fixed = 2 * delta.key_heads * delta.key_dim if leaf in ("attn_qkv", "ssm_conv1d") else 0
        return axis, delta.order(parameter.shape[axis], fixed)
