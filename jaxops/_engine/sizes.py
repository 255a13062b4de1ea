"""The sizes of an engine's cache and steps. Each size of step is one program to compile."""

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
_FIRST_TOKENS, _FIRST_TOKENS_PER_ROW = 16384, 512  # Of a cache with no bound, which then grows.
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
    # There, only the pages in use take memory. So one size can serve most calls.
    first = max(rows * _FIRST_TOKENS_PER_ROW, _FIRST_TOKENS * on_cpu_kernels(model, options))
    return Capacity(
        rows=rows,
        pages=pages_for(-(-settings.cache_tokens // lanes) if settings.cache_tokens else first),
        windows=tuple(sorted({x.window for x in config.each(Attention) if x and x.window})),
        is_recurrent=any(block.is_recurrent for block in config.blocks),
        chunk=_CHUNK_FOR_EXPERTS if any(config.each(Experts)) else _CHUNK,
        checked=min(rows * (longest_draft + 1), max(2 * rows, 32)) if longest_draft else 0,
    )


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
