"""The decoder that every family runs on: embed, residual blocks, norm, head."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from jaxops._models.blocks import Block, RMSNorm, Stream, Tokens
from jaxops._models.parallel import Shards
from jaxops._models.parameters import Parameter, Split

_Block = TypeVar("_Block", bound=Block)


class Weights(NamedTuple):
    """Arrays, or the `Parameter`s that declare them."""

    embedding: Any
    blocks: tuple[tuple[Any, dict[str, Any]], ...]  # Those of each block's norm, and its own.
    norm: Any
    head: Any  # None when it is the embedding table.


@dataclasses.dataclass(frozen=True)
class Config:
    """A model's architecture.

    Attributes:
        context_size: The most tokens that it was made for.
        layers: The blocks of each layer, as files number them.
        norm: The one before the head.
        tied: Whether the embedding table is also the head.
        end_tokens: The ids that end a reply.
        suppressed_tokens: The ids that are never generated.
        logits_scaling: Divides the logits.
    """

    model_type: str
    vocab_size: int
    hidden_size: int
    context_size: int
    layers: tuple[tuple[Block, ...], ...] = dataclasses.field(repr=False)
    norm: RMSNorm = dataclasses.field(repr=False)
    tied: bool
    end_tokens: tuple[int, ...] = ()
    suppressed_tokens: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0

    @property
    def blocks(self) -> list[Block]:
        return [block for layer in self.layers for block in layer]

    def each(self, kind: type[_Block]) -> list[_Block | None]:
        """Every layer's block of this kind, if it has one."""
        return [next((x for x in layer if isinstance(x, kind)), None) for layer in self.layers]

    @property
    def vocabulary(self) -> Split:
        return Split(1, self.vocab_size, "vocabulary", is_divisible=True)

    @functools.cached_property
    def declared(self) -> Weights:
        width = self.hidden_size

        def of_block(index: int, block: Block) -> Any:
            own = block.norm.parameters(width), block.parameters(width)
            return jax.tree.map(lambda parameter: parameter.in_layer(index), own)

        table = self.vocabulary, width
        return Weights(
            Parameter("token_embd.weight", table, "matrix"),
            tuple(of_block(i, block) for i, layer in enumerate(self.layers) for block in layer),
            self.norm.parameters(width),
            None if self.tied else Parameter("output.weight", table, "matrix"),
        )

    def parameters(self) -> Iterator[Parameter]:
        """Every tensor, with the stacked ones in their parts."""
        return (piece for whole in jax.tree.leaves(self.declared) for piece in whole.pieces)


def hidden_states(
    config: Config, weights: Weights, ids: Array, states: Any, tokens: Tokens, shards: Shards
) -> tuple[Array, Any]:
    """[T, width] for the packed `ids` [T], and the blocks' new states."""
    h = shards.sum(jaxops.embed(weights.embedding, shards.own(ids, config.vocabulary)))
    is_token = (ids >= 0) & (ids < config.vocab_size)
    h *= jnp.where(is_token, config.embedding_multiplier, jnp.nan)[:, None]
    new_states = []
    for block, own, state in zip(config.blocks, weights.blocks, states, strict=True):
        h, state = _residual(block, config.residual_multiplier, shards, own, h, state, tokens)
        new_states.append(state)
    return h, tuple(new_states)


@jax.jit(static_argnums=(0, 1, 2))  # Blocks that are alike are then traced and lowered once.
def _residual(
    block: Block, factor: float, shards: Shards, weights: Any, h: Array, state: Any, tokens: Tokens
) -> tuple[Array, Any]:
    if all(x.split_axis is None for x in jax.tree.leaves(block.parameters(h.shape[1]))):
        shards = Shards()  # Every device computes all of it.
    norm_weights, own = weights
    stream = Stream(h, block.norm, norm_weights, factor, shards, tokens.is_real)
    return block(own, stream, state, tokens)


def logits(
    config: Config, weights: Weights, h: Array, shards: Shards, where: Array | None = None
) -> Array:
    head = weights.embedding if weights.head is None else weights.head
    x, factor = config.norm(weights.norm, h), 1 / config.logits_scaling
    own = jaxops.fused_linear(x, head, factor=factor, where=where)
    return shards.whole_units(own, config.vocabulary)
