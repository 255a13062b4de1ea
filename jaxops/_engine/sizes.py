"""The sizes of an engine's cache and steps. Each size of step is one program to compile."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxops._core import native
from jaxops._core.options import Options
from jaxops._engine.programs import Kind
from jaxops._engine.scheduling import Capacity, pages_for
from jaxops._engine.settings import Settings
from jaxops._models import Model, parallel
from jaxops._models.blocks import Attention, Experts

DEFAULT_SEQUENCES = 32
_FIRST_LENGTH, _FIRST_LENGTH_ON_KERNELS = 2048, 16384  # Of a sequence, until one is longer.
_FIRST_TOKENS_PER_ROW = 512  # Of a cache with no bound.
_CHUNK, _CHUNK_FOR_EXPERTS = 256, 512  # Each expert sees few of the tokens.


def on_cpu_kernels(model: Model, options: Options) -> bool:
    device, *_ = jnp.asarray(jax.tree.leaves(model)[0]).devices()
    is_chosen = device.platform == "cpu" and options.implementation != "xla"
    return is_chosen and native.DRAW_TOKENS in native.backend("cpu").helpers


def count_lanes(model: Model) -> int:
    return parallel.size_of(model.mesh, parallel.DATA)


def capacity(model: Model, settings: Settings, longest_draft: int, options: Options) -> Capacity:
    """Of one lane."""
    config, lanes = model.config, count_lanes(model)
    sequences = settings.max_sequences or DEFAULT_SEQUENCES
    rows = max(-(-sequences // lanes), min(sequences, 2))  # A guided pair shares its lane.
    # On the CPU's kernels, only the pages in use cost memory and time, so one size serves most.
    longest = _FIRST_LENGTH_ON_KERNELS if on_cpu_kernels(model, options) else _FIRST_LENGTH
    unbounded = max(rows * _FIRST_TOKENS_PER_ROW, longest)
    pages = pages_for(-(-settings.cache_tokens // lanes) if settings.cache_tokens else unbounded)
    return Capacity(
        rows=rows,
        pages=pages,
        longest=min(pages, pages_for(longest)),
        windows=tuple(sorted({x.window for x in config.each(Attention) if x and x.window})),
        is_recurrent=any(block.is_recurrent for block in config.blocks),
        chunk=_CHUNK_FOR_EXPERTS if any(config.each(Experts)) else _CHUNK,
        checked=min(rows * (longest_draft + 1), max(2 * rows, 32)) if longest_draft else 0,
    )


def grown(capacity: Capacity, needs: list[int], is_bounded: bool) -> Capacity:
    """With room for one job whose sequences need so many pages."""
    pages, longest = capacity.pages, capacity.longest
    while sum(needs) > pages and not is_bounded:
        pages *= 4
    while max(needs) > longest:
        longest *= 4
    return dataclasses.replace(capacity, pages=pages, longest=min(longest, pages))


def of_step(kind: Kind, tokens: int, capacity: Capacity) -> int:
    """The products skip padding, so a few sizes do."""
    chunk, rows = capacity.chunk, capacity.rows
    *smaller, largest = {
        Kind.READ: (chunk // 8, chunk // 2, chunk + rows),
        Kind.SCORE: (chunk + rows,),
        Kind.DECODE: (1, 4, 16, rows),
        Kind.VERIFY: (4, 16, capacity.checked),
    }[kind]
    return next((size for size in smaller if tokens <= size < largest), largest)
