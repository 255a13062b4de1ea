"""What the engine compiles. A step reads packed tokens into the cache, and draws the next ones.

On a mesh, a program runs whole on every device. Each index of the data axis is a *lane*, with its
own sequences and pools. A batch has the rows of all lanes, one after another.
"""

import dataclasses
import enum
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jaxops._core.unwritten import unwritten
from jaxops._engine.request import NO_TOKEN
from jaxops._engine.sampler import Draws, Sampler, scored
from jaxops._engine.scheduling import PAGE, Capacity
from jaxops._models import Model, decoder, parallel
from jaxops._models import cache as caches
from jaxops._models.blocks import Attention, Block, Places, Room, Tokens
from jaxops._models.model import as_run, specs
from jaxops._models.parallel import shards_of
from jaxops._models.pytrees import pytree

LONGEST_DRAFT = 15  # With the last token, as many as `paged_attention` computes one by one.
_SCORED_AT_ONCE = 32  # Rows of logits, which are large.


class Kind(enum.Enum):
    READ = enum.auto()  # Pieces of prompts, beside single tokens of those that decode.
    SCORE = enum.auto()  # The same, with the log-probabilities of given tokens.
    DECODE = enum.auto()  # Single tokens, for several steps in a row.
    VERIFY = enum.auto()  # Each sequence's last token, and a draft of those that follow.


@pytree
class Batch:
    """T tokens of R sequences. The first four fields are those of `Tokens`.

    Attributes:
        targets: [T], the next token where its log-probability is wanted, and else NO_TOKEN.
        leaders: [R], the row that draws for each: itself, or the one before a negative prompt.
        budgets: [R], the most tokens that each draws.
        doubt_limits: [R]. A draw's *doubt* is 1 less its probability, if that was asked for. The
            steps stop once the doubts of all rows add up to more than their limits.
        controls: [R, ...], as `Sampler` takes them.
    """

    cu_seqlens: Any
    kv_lengths: Any
    positions: Any
    places: Places
    ids: Any
    targets: Any
    leaders: Any
    budgets: Any
    doubt_limits: Any
    controls: Any


def allocate(model: Model, old: Any, *, capacity: Capacity, dtype: DTypeLike) -> Any:
    """A pool for each block, which begins with all that the `old` one holds, if there is one."""
    room = Room(1, PAGE, dtype, shards_of(model.mesh))

    def pool_of(block: Block) -> Any:
        window = block.window if isinstance(block, Attention) else None
        count = capacity.slots if block.is_recurrent else capacity.pages_of(window or 0)
        return jax.tree.map(lambda x: unwritten((count, *x.shape[1:]), x.dtype), one(block))

    @functools.cache
    def one(block: Block) -> Any:
        return jax.eval_shape(functools.partial(block.empty_state, room))

    def local(old: Any) -> Any:
        new = tuple(map(pool_of, model.config.blocks))
        return jax.tree.map(lambda x, y: x.at[: len(y)].set(y), new, old) if old else new

    if model.mesh is None:
        return local(old)
    states = caches.specs(tuple(map(one, model.config.blocks)), model.mesh)
    return parallel.per_device(local, model.mesh, (old and states,), states)(old)


def step(
    model: Model,
    cache: Any,
    batch: Batch,
    tables: Any,
    *,
    kind: Kind,
    has_kernel: bool,
) -> tuple[tuple[Draws, Any], Any]:
    """Gives the draws, the targets with their log-probabilities, and the cache."""

    def local(model: Model, cache: Any, batch: Batch, tables: Any) -> Any:
        model, batch = as_run(model), jax.tree.map(parallel.own_rows, batch)
        sampler = Sampler(batch.controls, **tables, has_kernel=has_kernel)
        most = {Kind.DECODE: PAGE, Kind.VERIFY: LONGEST_DRAFT + 1}.get(kind, 1)
        draws = Draws.none(len(batch.budgets), most, sampler.biases.shape[1])
        if kind is Kind.DECODE:
            draws, cache = _decode(model, cache, batch, sampler, draws)
            return (jax.tree.map(parallel.all_rows, draws), None), cache
        wanted = _drawing(batch) if kind is Kind.READ else None
        h, cache = _hidden_states(model, cache, batch, len(batch.ids), wanted)
        draws = (_verify if kind is Kind.VERIFY else _read)(model, h, batch, sampler, draws)
        scores = _scores(model, h, batch.targets) if kind is Kind.SCORE else None
        return jax.tree.map(parallel.all_rows, (draws, scores)), cache

    if model.mesh:
        states = caches.specs(cache, model.mesh)
        in_specs = specs(model, model.mesh), states, P(), P()
        local = parallel.per_device(local, model.mesh, in_specs, (P(), states))
    return local(model, cache, batch, tables)


def _drawing(batch: Batch) -> Array:
    """[T]: the last token of each sequence that draws after it."""
    owners = batch.places.owners
    is_last = jnp.arange(len(owners), dtype=jnp.int32) + 1 == batch.cu_seqlens[owners + 1]
    return (owners >= 0) & is_last & (batch.budgets[batch.leaders] > 0)[owners]


def _hidden_states(
    model: Model, cache: Any, batch: Batch, longest: int, wanted: Array | None = None
) -> tuple[Array, Any]:
    lengths = jnp.minimum(jnp.diff(batch.cu_seqlens), batch.kv_lengths)
    is_real = batch.places.owners >= 0 if len(batch.ids) > 1 else None
    tokens = Tokens(
        batch.cu_seqlens, lengths, batch.kv_lengths, batch.positions, is_real, batch.places, longest
    )
    inputs = batch.ids, cache, tokens, shards_of(model.mesh), wanted
    return decoder.hidden_states(model.config, model.weights, *inputs)


def _logits(model: Model, h: Array, where: Array) -> Array:
    return decoder.logits(model.config, model.weights, h, shards_of(model.mesh), where)


def _read(model: Model, h: Array, batch: Batch, sampler: Sampler, draws: Draws) -> Draws:
    logits = _logits(model, h[batch.cu_seqlens[1:] - 1], batch.budgets[batch.leaders] > 0)
    return sampler.draw(draws, logits, jnp.arange(len(logits), dtype=jnp.int32), batch.budgets)


def _scores(model: Model, h: Array, targets: Array) -> tuple[Array, ...]:
    def of_rows(rows: Array) -> Any:
        logits = _logits(model, h[rows], wanted(rows))
        tokens = jnp.where(jnp.isnan(logits).any(axis=1), NO_TOKEN, targets[rows])
        return tokens, *scored(logits, targets[rows])

    def wanted(rows: Array) -> Array:
        return (rows < len(h)) & (targets[rows] != NO_TOKEN)

    blocks = jnp.arange(len(h) + -len(h) % _SCORED_AT_ONCE).reshape(-1, _SCORED_AT_ONCE)
    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_rows, blocks[0]))
    each = lax.map(lambda x: lax.cond(wanted(x).any(), of_rows, lambda _: nothing, x), blocks)
    return tuple(lax.collapse(x, 0, 2)[: len(h)] for x in each)


def _verify(model: Model, h: Array, batch: Batch, sampler: Sampler, draws: Draws) -> Draws:
    logits = _logits(model, h, batch.places.owners >= 0)
    return sampler.draw(draws, logits, batch.cu_seqlens[:-1], batch.budgets, batch.ids)


def _decode(
    model: Model, cache: Any, batch: Batch, sampler: Sampler, draws: Draws
) -> tuple[Draws, Any]:
    """Steps on until any sequence has ended or spent its budget, so that the batch can change."""
    due, is_live = batch.budgets > 0, batch.kv_lengths > 0
    end_tokens = jnp.int32([NO_TOKEN, *model.config.end_tokens])

    def advance(carry: Any) -> Any:
        _, batch, draws, cache = carry
        h, cache = _hidden_states(model, cache, batch, longest=1)
        logits = _logits(model, h, is_live)
        draws = sampler.draw(draws, logits, batch.cu_seqlens[:-1], due.astype(jnp.int32))
        is_unsure = (1 - jnp.exp(draws.logprobs)).sum() > batch.doubt_limits.sum()
        if model.mesh and model.mesh.is_multi_process:  # Unlike hosts may round apart.
            draws = dataclasses.replace(draws, tokens=parallel.of_first_shard(draws.tokens))
            is_unsure = parallel.of_first_shard(is_unsure.astype(jnp.int32)) > 0
        is_end = (draws.last()[:, None] == end_tokens).any(axis=1)
        ends = due & (is_end | (draws.counts == batch.budgets))
        batch = dataclasses.replace(
            batch,
            ids=draws.last()[batch.leaders],
            positions=batch.positions + is_live,
            kv_lengths=batch.kv_lengths + is_live,
            places=dataclasses.replace(batch.places, slots=batch.places.dst_slots),
        )
        return ~(ends.any() | is_unsure), batch, draws, cache

    return lax.while_loop(lambda carry: carry[0], advance, (due.any(), batch, draws, cache))[2:]
