"""The shape of a model, in terms that belong to no family and no file format."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    """Causal grouped-query attention.

    Attributes:
        scale: Multiplies the scores.
        frequencies: RoPE's, one per pair of channels; empty for a layer without positions.
        window: How many keys a query sees, its own included; None for all.
        head_norms: Whether each head of the queries and keys is normalised before RoPE.
    """

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    window: int | None = None
    head_norms: bool = False
    input_bias: bool = False
    output_bias: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} KV heads do not divide {self.heads} query heads")

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the queries, keys and values."""
        kv_width = self.kv_heads * self.head_dim
        return self.heads * self.head_dim, kv_width, kv_width


@dataclasses.dataclass(frozen=True)
class MambaConfig:
    """A Mamba-2 mixer. Adjacent heads share B and C, in `groups` runs."""

    heads: int
    head_dim: int
    state_size: int
    groups: int
    conv_width: int
    dt_limit: tuple[float, float] | None = None
    conv_bias: bool = True
    bias: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.groups:
            raise ValueError(f"{self.groups} Mamba groups do not divide {self.heads} heads")

    @property
    def inner_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def conv_channels(self) -> int:
        """Those of x, B and C together."""
        return self.inner_size + 2 * self.groups * self.state_size


@dataclasses.dataclass(frozen=True)
class ExpertsConfig:
    """`count` gated MLPs of width `size`, of which each token uses `active`."""

    count: int
    active: int
    size: int

    def __post_init__(self) -> None:
        if self.active > self.count:
            raise ValueError(f"a token cannot use {self.active} of {self.count} experts")


@dataclasses.dataclass(frozen=True)
class Config:
    """A model's architecture.

    Attributes:
        context_size: The most tokens that it was made for.
        mixers: One for each layer.
        mlp_size: The width of the MLP that every token goes through; 0 if layers have none.
        tied: Whether the embedding table is also the output head.
        end_tokens: The ids that end a reply.
        logits_scaling: Divides the logits.
        suppressed_tokens: The ids that are never generated.
    """

    model_type: str
    vocab_size: int
    hidden_size: int
    context_size: int
    mixers: tuple[AttentionConfig | MambaConfig, ...] = dataclasses.field(repr=False)
    mlp_size: int
    norm_eps: float
    tied: bool
    end_tokens: tuple[int, ...]
    mlp_bias: bool = False
    experts: ExpertsConfig | None = None
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0
    suppressed_tokens: tuple[int, ...] = dataclasses.field(default=(), repr=False)
