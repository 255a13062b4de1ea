"""A model in the terms of `config.json`: the keys that families share, for its own to complete."""

from typing import Any

from jaxops._models.blocks import MLP, Attention, Block, Experts, Mamba
from jaxops._models.decoder import Config
from jaxops._models.huggingface import rope
from jaxops._models.huggingface.keys import FULL, SLIDING


class JsonDescription:
    """Where layers differ, the `keys` are the first's. A block that the model lacks is None.

    Attributes:
        attention: One with RoPE and no window, if there is such.
        mlp: One without experts, if there is such.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        attentions, mlps = self.blocks(Attention), self.blocks(MLP)
        self.attention: Any = min(
            attentions, key=lambda x: (not x.rope, bool(x.window)), default=None
        )
        self.mlp: Any = min(mlps, key=lambda x: isinstance(x, Experts), default=None)
        self.experts: Any = config.first(Experts)
        self.mamba: Any = config.first(Mamba)
        self.keys: dict[str, Any] = {
            "vocab_size": config.vocab_size,
            "hidden_size": config.hidden_size,
            "num_hidden_layers": len(config.layers),
            "max_position_embeddings": config.context_size,
            "tie_word_embeddings": config.tied,
            "rms_norm_eps": config.norm.eps,
        }
        if self.attention:
            self._describe_attention(self.attention)
        if self.mlp:
            self.keys |= {"intermediate_size": self.mlp.size, "mlp_bias": self.mlp.bias}
        if self.experts:
            self.keys |= {
                "num_experts": self.experts.router.count,
                "num_experts_per_tok": self.experts.router.active,
                "moe_intermediate_size": self.experts.size,
            }
        if self.mamba and self.mamba.dt_limit:
            self.keys["time_step_limit"] = list(self.mamba.dt_limit)

    def blocks(self, kind: type[Block]) -> list[Any]:
        return [block for block in self.config.blocks if isinstance(block, kind)]

    def rename(self, **names: str) -> None:
        self.keys |= {new: self.keys.pop(old) for old, new in names.items()}

    def list_layers(self, other: str = "") -> None:
        """`other` is the type of a layer without attention."""
        blocks = self.config.each(Attention)
        self.keys["layer_types"] = [(SLIDING if x.window else FULL) if x else other for x in blocks]

    def _describe_attention(self, block: Attention) -> None:
        self.keys |= {
            "num_attention_heads": block.heads,
            "num_key_value_heads": block.kv_heads,
            "head_dim": block.head_dim,
            "attention_bias": block.input_bias,
            "sliding_window": max(x.window or 0 for x in self.blocks(Attention)) or None,
        }
        if block.rope:  # In the spelling that transformers 4 reads too.
            scaling = rope.describe(block.rope)
            self.keys["rope_theta"] = scaling.pop("rope_theta")
            self.keys["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
            self.keys["partial_rotary_factor"] = block.rope.channels / block.head_dim
