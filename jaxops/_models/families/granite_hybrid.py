"""Granite 4: Mamba-2 and attention layers, with or without experts, and with or without RoPE."""

from jaxops._models.blocks import MLP, Block, Mamba
from jaxops._models.families import (
    Config,
    Description,
    GgufKeys,
    JsonDescription,
    JsonKeys,
    granite,
    mamba2,
)
from jaxops._models.huggingface.keys import FULL, RECURRENT

_MOE = "block_sparse_moe"


class GraniteHybrid(granite.Granite):
    model_types = ["granitemoehybrid"]
    architectures = ["granitehybrid", "granitemoe"]
    class_name = "GraniteMoeHybridForCausalLM"
    defaults = {**granite.Granite.defaults, "num_local_experts": 8, "num_experts_per_tok": 2}
    names = {
        **{name: x for name, x in granite.Granite.names.items() if not x.startswith("mlp.")},
        **mamba2.names("mamba"),
        **dict.fromkeys(["ffn_gate_up", "ffn_gate_up_shexp"], "shared_mlp.input_linear.*"),
        **dict.fromkeys(["ffn_down", "ffn_down_shexp"], "shared_mlp.output_linear.*"),
        "ffn_gate_inp": f"{_MOE}.router.layer.* {_MOE}.router.*",
        "ffn_gate_up_exps": f"{_MOE}.input_linear.* {_MOE}.experts.gate_up_proj",
        "ffn_gate_exps": f"{_MOE}.experts.{{}}.gate_proj.*",
        "ffn_up_exps": f"{_MOE}.experts.{{}}.up_proj.*",
        "ffn_down_exps": f"{_MOE}.output_linear.* {_MOE}.experts.down_proj "
        f"{_MOE}.experts.{{}}.down_proj.*",
    }

    def from_json(self, keys: JsonKeys) -> Config:
        kinds = keys.layer_types([RECURRENT] * keys.layer_count, RECURRENT)
        rope = {} if keys.get("position_embedding_type") == "rope" else {"rope": None}
        traits = granite.attention_traits(keys) | rope
        blocks = [keys.attention(**traits) if kind == FULL else _mamba(keys) for kind in kinds]
        mlp: MLP = keys.mlp(keys.count("shared_intermediate_size", 1024))
        if keys.count("num_local_experts", 0, least=0):
            mlp = keys.experts("intermediate_size", shared_size=mlp.size)
        return keys.config(blocks, mlp, **granite.multipliers(keys))

    def from_gguf(self, keys: GgufKeys, other: Block | None = None) -> Config:
        has_mamba = keys.architecture == "granitehybrid" and keys.has("ssm_in.weight")
        return super().from_gguf(keys, keys.mamba() if has_mamba else None)

    def to_gguf(self, file: Description) -> None:
        super().to_gguf(file)
        if not file.mamba:
            file.architecture = "granitemoe" if file.experts else "granite"
            if file.architecture == "granitemoe" and not file.keys[granite.HAS_ROPE]:
                file.refuse("experts, but neither Mamba layers nor RoPE")
        elif file.mamba.inner_size != 2 * file.config.hidden_size:
            file.refuse("a mamba_expand other than 2")
        else:
            file.list_kv_heads()

    def to_json(self, file: JsonDescription) -> None:
        super().to_json(file)
        file.list_layers(RECURRENT)
        file.keys |= {
            "mamba_n_heads": 1,  # transformers checks it, even with no such layer.
            "position_embedding_type": "rope" if file.attention and file.attention.rope else "nope",
            "num_local_experts": file.keys.pop("num_experts", 0),
            "num_experts_per_tok": file.keys.get("num_experts_per_tok", 0),
            "shared_intermediate_size": file.experts.shared_size if file.experts else file.mlp.size,
        }
        if block := file.mamba:
            file.keys |= {
                "mamba_n_heads": block.heads,
                "mamba_expand": block.inner_size // file.config.hidden_size,
                "mamba_d_state": block.state_size,
                "mamba_n_groups": block.groups,
                "mamba_d_conv": block.conv_width,
                "mamba_conv_bias": block.conv_bias,
                "mamba_proj_bias": block.bias,
            }


def _mamba(keys: JsonKeys) -> Mamba:
    heads = keys.count("mamba_n_heads", 128)
    head_dim, rest = divmod(keys.count("mamba_expand", 2) * keys.count("hidden_size"), heads)
    if rest:
        raise ValueError(f"{keys.origin}: {heads} Mamba heads do not divide its inner size")
    if keys.get("mamba_d_head", "auto") not in ("auto", head_dim):
        keys.refuse("mamba_d_head", f"mamba_expand * hidden_size / mamba_n_heads = {head_dim}")
    return Mamba(
        keys.norm("attn_norm"),
        heads=heads,
        head_dim=head_dim,
        state_size=keys.count("mamba_d_state", 256),
        groups=keys.count("mamba_n_groups", 1),
        conv_width=keys.count("mamba_d_conv", 4),
        dt_limit=keys.step_limits("time_step_limit"),
        conv_bias=keys.flag("mamba_conv_bias", True),
        bias=keys.flag("mamba_proj_bias"),
    )
