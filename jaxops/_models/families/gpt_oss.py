"""gpt-oss: attention with sinks, a window in every other layer, and clamped experts with biases."""

from typing import Any

import numpy as np

from jaxops._models.blocks import ClampedExperts
from jaxops._models.families import (
    Config,
    Description,
    Family,
    GgufKeys,
    JsonDescription,
    JsonKeys,
    llama,
    without,
)
from jaxops._models.huggingface.keys import SLIDING
from jaxops._models.parameters import Parameter

_YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096}


def _expert_traits(keys: JsonKeys | GgufKeys) -> dict[str, Any]:
    norm, router = keys.norm("post_attention_norm"), keys.router(bias=True)
    return {"kind": ClampedExperts, "norm": norm, "router": router, "bias": True}


class GptOss(Family):
    model_types = ["gpt_oss"]
    architectures = ["gpt-oss"]
    class_name = "GptOssForCausalLM"
    defaults = {
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 64,
        "attention_bias": True, "sliding_window": 128, "rms_norm_eps": 1e-5,
        "default_theta": 150000.0, "num_experts": 128, "num_experts_per_tok": 4,
    }  # fmt: skip
    names = {
        **without(llama.Llama.names, "ffn_"),
        "attn_sinks": "self_attn.sinks",
        "post_attention_norm": "post_attention_layernorm.*",
        "ffn_gate_inp": "mlp.router.*",
        **{f"ffn_{x}_exps.weight": f"mlp.experts.{x}_proj" for x in ("gate_up", "down")},
        **{f"ffn_{x}_exps.bias": f"mlp.experts.{x}_proj_bias" for x in ("gate_up", "down")},
    }
    transposes_experts = True
    reorders_heads = has_rope_tensors = has_old_nvfp4 = False

    def from_json(self, keys: JsonKeys) -> Config:
        keys = keys.changed(
            rope_parameters=keys.get("rope_parameters", _YARN | {"truncate": False}),
            layer_types=keys.periodic(2, SLIDING),
        )
        experts = keys.experts(
            "intermediate_size",
            limit=keys.positive("swiglu_limit", ClampedExperts.limit),
            slope=keys.positive("swiglu_alpha", ClampedExperts.slope),
            **_expert_traits(keys),
        )
        return keys.config(keys.attentions(0, sinks=True, **llama.biases(keys)), experts)

    def from_gguf(self, keys: GgufKeys) -> Config:
        rope = keys.rope(truncate=False)  # As its releases have it, though older files do not say.
        keys.fields.expect(keys.key("rope.freq_base_swa"), rope.base)
        blocks = keys.attentions(windows=keys.windows(2), rope=rope, sinks=True)
        return keys.config(blocks, keys.experts(**_expert_traits(keys)))

    def to_gguf(self, file: Description) -> None:
        file.give_period_of_windows()
        file.keys.setdefault("attention.sliding_window", file.keys["context_length"])
        if file.config.tied or not (file.attention and file.attention.output_bias):
            file.refuse("a tied head, or attention with no biases")

    def to_json(self, file: JsonDescription) -> None:
        file.list_layers()
        file.rename(num_experts="num_local_experts", moe_intermediate_size="intermediate_size")
        file.keys |= {"swiglu_limit": file.experts.limit, "swiglu_alpha": file.experts.slope}
        file.keys["rope_scaling"] = file.keys["rope_scaling"] or {"rope_type": "default"}

    def order(self, config: Config, parameter: Parameter) -> tuple[int, np.ndarray] | None:
        """An expert's gates and values take turns."""
        if "gate_up" not in parameter.name:
            return None
        return 1 - len(parameter.shape), np.arange(parameter.shape[1]).reshape(-1, 2).T.ravel()
