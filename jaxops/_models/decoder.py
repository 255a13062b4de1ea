"""The decoder that every family runs on: embed, residual blocks, norm, head."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from jaxops._models.blocks import Block, Earlier, LayerInputs, RMSNorm, Stream, Tokens
from jaxops._models.blocks.linear import product
from jaxops._models.parallel import Shards
from jaxops._models.parameters import Parameter, Split
from jaxops._models.recomputing import recomputed

_Block = TypeVar("_Block", bound=Block)
Step = Block | Iterable[Block | None] | None  # The block of every layer, or of each; or none.


def in_layers(*steps: Step) -> tuple[tuple[Block, ...], ...]:
    """The blocks of each layer. The first step must list them."""
    each = (x if isinstance(x, Iterable) else itertools.repeat(x) for x in steps)
    return tuple(tuple(filter(None, layer)) for layer in zip(*each, strict=False))


class Weights(NamedTuple):
    """Arrays, or the `Parameter`s that declare them."""

    embedding: Any
    blocks: tuple[tuple[Any, dict[str, Any]], ...]  # Those of each block's norms, and its own.
    norm: Any
    head: Any  # None when it is the embedding table.
    layer_inputs: Any

    @property
    def logit_matrix(self) -> Any:
        return self.embedding if self.head is None else self.head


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
        logits_softcap: With a cap c, they then become `c * tanh(logits / c)`.
        module: What transformers calls the decoder, in a model that also takes images.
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
    logits_softcap: float | None = None
    layer_inputs: LayerInputs | None = dataclasses.field(default=None, repr=False)
    module: str = dataclasses.field(default="model", repr=False)

    @property
    def blocks(self) -> list[Block]:
        return [block for layer in self.layers for block in layer]

    def each(self, kind: type[_Block]) -> list[_Block | None]:
        """Every layer's block of this kind, if it has one."""
        return [next((x for x in layer if isinstance(x, kind)), None) for layer in self.layers]

    def first(self, kind: type[_Block]) -> _Block | None:
        return next(filter(None, self.each(kind)), None)

    def within(self, capacity: int) -> "Config":
        """As it runs on a cache with room for so many tokens."""
        layers = tuple(tuple(block.within(capacity) for block in layer) for layer in self.layers)
        return self if layers == self.layers else dataclasses.replace(self, layers=layers)

    @property
    def vocabulary(self) -> Split:
        return Split(1, self.vocab_size, "vocabulary", is_divisible=True)

    @functools.cached_property
    def declared(self) -> Weights:
        width = self.hidden_size

        def of_block(index: int, block: Block) -> Any:
            norms = tuple(norm and norm.parameters(width) for norm in (block.norm, block.post_norm))
            own = norms, block.parameters(width)
            return jax.tree.map(lambda parameter: parameter.in_layer(index), own)

        table, inputs = (self.vocabulary, width), self.layer_inputs
        return Weights(
            Parameter("token_embd.weight", table, "matrix"),
            tuple(of_block(i, block) for i, layer in enumerate(self.layers) for block in layer),
            self.norm.parameters(width),
            None if self.tied else Parameter("output.weight", table, "matrix"),
            inputs and inputs.parameters(width, len(self.layers), self.vocabulary),
        )

    def parameters(self) -> Iterator[Parameter]:
        """Every tensor, with the stacked ones in their parts."""
        return (piece for whole in jax.tree.leaves(self.declared) for piece in whole.pieces)


def hidden_states(
    config: Config,
    weights: Weights,
    ids: Array,
    states: Any,
    tokens: Tokens,
    shards: Shards,
    wanted: Array | None = None,
    remat: bool = False,
) -> tuple[Array, Any]:
    """[T, width] for the packed `ids` [T], and the blocks' new states.

    If only some tokens are `wanted` [T], the others stop at the last block that keeps a state.
    With `remat`, a backward pass computes each block again from its input.
    """

    def embedded(table: Any) -> Array:
        return shards.sum(jaxops.embed(table, shards.own(ids, config.vocabulary)))

    is_token = (ids >= 0) & (ids < config.vocab_size)
    h = embedded(weights.embedding)
    h *= jnp.where(is_token, config.embedding_multiplier, jnp.nan)[:, None]
    inputs: Any = [None] * len(config.layers)
    if config.layer_inputs:
        rows = embedded(weights.layer_inputs["table"])
        inputs = config.layer_inputs(weights.layer_inputs, h, rows)
    blocks = ((block, x) for layer, x in zip(config.layers, inputs, strict=True) for block in layer)
    factor, new_states = config.residual_multiplier, list[Any]()
    is_uncached = tokens.rows is not None
    run = _recomputed_residual if remat else functools.partial(_residual, is_uncached)
    for (block, layer_input), own, state in zip(blocks, weights.blocks, states, strict=True):
        if wanted is not None and not any(states[len(new_states) :]):
            tokens = dataclasses.replace(tokens, is_real=wanted)
        borrowed = block.borrowed(Earlier(new_states, layer_input))
        h, state = run(block, factor, shards, h, own, state, borrowed, tokens)
        new_states.append(state)
    return h, tuple(new_states)


@jax.jit(static_argnums=(0, 1, 2, 3))  # Blocks that are alike are then traced and lowered once.
def _residual(
    keeps_only_inputs: bool,
    block: Block,
    factor: float,
    shards: Shards,
    h: Array,
    weights: Any,
    state: Any,
    borrowed: Any,
    tokens: Tokens,
) -> tuple[Array, Any]:
    if all(x.split_axis is None for x in jax.tree.leaves(block.parameters(h.shape[1]))):
        shards = Shards()  # Every device computes all of it.
    norm_weights, own = weights
    stream = Stream(
        h, block, norm_weights, factor, shards, tokens.is_real, borrowed, keeps_only_inputs
    )
    return block(own, stream, state, tokens)


@jax.jit(static_argnums=(0, 1, 2))
def _recomputed_residual(block: Block, factor: float, shards: Shards, *arrays: Any) -> Any:
    return recomputed(functools.partial(_residual, False, block, factor, shards), *arrays)


def logits(
    config: Config, weights: Weights, h: Array, shards: Shards, where: Array | None = None
) -> Array:
    return head(config, weights.logit_matrix, config.norm(weights.norm, h), shards, where)


def head(config: Config, matrix: Any, x: Array, shards: Shards, where: Array | None) -> Array:
    """The logits of hidden states that have been through the last norm."""
    own = product(x, matrix, factor=1 / config.logits_scaling, where=where)
    if cap := config.logits_softcap:
        own = cap * jnp.tanh(own / cap)
    return shards.whole_units(own, config.vocabulary)
