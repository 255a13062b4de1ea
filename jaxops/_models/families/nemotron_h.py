"""Nemotron-H: each layer is one block: Mamba-2, attention with no positions, an MLP or experts."""

from typing import Any

from jaxops._files.fields import MAX_LAYERS
from jaxops._models.blocks import MLP, Attention, Block, Experts, Mamba, SigmoidRouter
from jaxops._models.families import (
    Config,
    Description,
    Family,
    GgufKeys,
    JsonDescription,
    JsonKeys,
    expert_names,
    mamba2,
    without,
)
from jaxops._models.huggingface.keys import FULL, RECURRENT

_LETTERS = {"M": RECURRENT, "*": FULL, "-": "mlp", "E": "moe"}
_SIZES = "mamba_num_heads mamba_head_dim ssm_state_size"
_OLD_KEYS = {
    "mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit", "mamba_conv_bias": "use_conv_bias",
}  # fmt: skip
_ROUTER = {  # By field of `SigmoidRouter`, the keys of both formats.
    "count": ("n_routed_experts", "expert_count"),
    "active": ("num_experts_per_tok", "expert_used_count"),
    "groups": ("n_group", "expert_group_count"),
    "active_groups": ("topk_group", "expert_group_used_count"),
}


def _mlp_traits(keys: JsonKeys | GgufKeys) -> dict[str, Any]:
    return {"norm": keys.norm("attn_norm"), "activation": "relu2", "gated": False}


def _block(keys: JsonKeys, kind: str) -> Block:
    if kind == FULL:
        return keys.attention(rope=None)
    if kind == RECURRENT:
        return mamba2.block(keys, keys.norm("attn_norm"), _SIZES)
    if kind == "mlp":
        return keys.mlp(bias=keys.flag("mlp_bias"), **_mlp_traits(keys))
    keys.expect("mlp_bias", False)
    counts: dict[str, Any] = {field: keys.count(key) for field, (key, _) in _ROUTER.items()}
    normalized, factor = (
        keys.flag("norm_topk_prob", True),
        keys.positive("routed_scaling_factor", 1),
    )
    return keys.experts(
        "moe_intermediate_size",
        router=SigmoidRouter(normalized=normalized, factor=factor, **counts),
        shared_size=keys.count("moe_shared_expert_intermediate_size"),
        latent_size=keys.count("moe_latent_size", 0, least=0),
        **_mlp_traits(keys),
    )


def _gguf_mlp(keys: GgufKeys, layer: int) -> MLP:
    if not keys.count("expert_count", 0, least=0):
        return keys.mlp(layer, **_mlp_traits(keys))
    sizes: dict[str, Any] = {x: keys.count(key, 1, least=0) or 1 for x, (_, key) in _ROUTER.items()}
    normalized, factor = keys.flag("expert_weights_norm"), keys.scale("expert_weights_scale", 1.0)
    router = SigmoidRouter(normalized=normalized, factor=factor, **sizes)
    latent = keys.count("moe_latent_size", 0, least=0)
    return keys.experts(layer=layer, router=router, latent_size=latent, **_mlp_traits(keys))


class NemotronH(Family):
    model_types = ["nemotron_h"]
    architectures = ["nemotron_h", "nemotron_h_moe"]
    class_name = "NemotronHForCausalLM"
    defaults = {
        "max_position_embeddings": 4096, "eos_token_id": 2, "num_key_value_heads": 8,
        "head_dim": 128, "n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1,
        "topk_group": 1,
    }  # fmt: skip
    json_limits = {
        **Family.json_limits, "mlp_hidden_act": ("relu2",), "mamba_hidden_act": ("silu", "swish"),
        "attention_bias": (False,), "sliding_window": (),
    }  # fmt: skip
    gguf_limits = without(Family.gguf_limits, "nextn", "expert_group_count")
    layers = "backbone.layers model.layers"
    names = {
        **mamba2.Mamba2.names,
        **expert_names("mixer.experts"),
        **{f"attn_{x}": f"mixer.{x[0]}_proj.*" for x in ("q", "k", "v", "output")},
        **{f"ffn_{x}": f"mixer.{x}_proj.*" for x in ("up", "down")},
        **{f"ffn_{x}_shexp": f"mixer.shared_experts.{x}_proj.*" for x in ("up", "down")},
        "token_embd": "backbone.embeddings.* backbone.embedding.* model.embeddings.*",
        "output_norm": "backbone.norm_f.* model.norm_f.*",
        "ffn_gate_inp": "mixer.gate.*",
        "exp_probs_b": "mixer.gate.e_score_correction_bias",
        "ffn_latent_down": "mixer.fc1_latent_proj.*",
        "ffn_latent_up": "mixer.fc2_latent_proj.*",
    }
    not_linear = mamba2.Mamba2.not_linear
    reorders_heads = False

    def from_json(self, keys: JsonKeys) -> Config:
        keys = keys.changed(**{new: keys.get(old, keys.get(new)) for old, new in _OLD_KEYS.items()})
        keys = keys.changed(rms_norm_eps=keys.positive("layer_norm_epsilon", 1e-5))
        usual = keys.get("layers_block_type", keys.get("layer_types"))
        if not isinstance(usual, list):
            usual = [
                _LETTERS.get(letter, letter) for letter in keys.text("hybrid_override_pattern")
            ]
        if not 0 < len(usual) <= MAX_LAYERS:
            raise ValueError(f"{keys.origin} must list from 1 to {MAX_LAYERS} layers")
        return keys.config([_block(keys, x) for x in keys.layer_types(usual, *_LETTERS.values())])

    def from_gguf(self, keys: GgufKeys) -> Config:
        blocks, sizes = keys.attentions(keys.mamba(), rope=None), keys.each("feed_forward_length")
        return keys.config([_gguf_mlp(keys, i) if n else blocks[i] for i, n in enumerate(sizes)])

    def to_gguf(self, file: Description) -> None:
        if not file.mamba or len({type(x) for x in file.config.each(MLP) if x}) > 1:
            file.refuse("no Mamba layers, or both experts and plain MLPs")
        file.list_kv_heads()
        file.keys["feed_forward_length"] = file.each(MLP, lambda block: block.size)
        file.keys["attention.layer_norm_epsilon"] = file.config.norm.eps
        if file.experts and isinstance(router := file.experts.router, SigmoidRouter):
            file.architecture = "nemotron_h_moe"
            file.keys |= {key: getattr(router, field) for field, (_, key) in _ROUTER.items()}
            file.keys["expert_weights_norm"] = router.normalized
            file.keys["expert_weights_scale"] = router.factor
            file.keys["moe_latent_size"] = file.experts.latent_size

    def to_json(self, file: JsonDescription) -> None:
        mamba2.describe(file, _SIZES)
        letters = {Mamba: "M", Attention: "*", MLP: "-", Experts: "E"}
        file.keys["hybrid_override_pattern"] = "".join(letters[type(x)] for x in file.config.blocks)
        if file.experts:
            router = file.experts.router
            del file.keys["num_experts"]
            file.keys |= {key: getattr(router, field) for field, (key, _) in _ROUTER.items()}
            file.keys |= {
                "norm_topk_prob": router.normalized,
                "routed_scaling_factor": router.factor,
                "moe_shared_expert_intermediate_size": file.experts.shared_size,
                "moe_latent_size": file.experts.latent_size or None,
            }
