"""The two compiled programs of generation, and the cache that they hand to each other."""

import dataclasses
import functools
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops
from jaxops._generation.sampler import Sampler
from jaxops._generation.settings import Settings
from jaxops._models import Cache, Model

NO_TOKEN = -1
# Each size is one more program to compile; each gap between two is padding to compute.
_CHUNK_SIZES = (1, 16, 32, 64, 128, 192, 256)
_MAX_CHUNK_TOKENS = 2048  # Over the whole batch. It bounds the activations' memory.
# Steps run in bursts, so that the host's work per call is spread over many tokens. A burst is
# short enough for text to look live, and for Ctrl-C or a stop string to act at once.
_BURST_SECONDS = 0.05
_MAX_BURST = 32


def _advance(
    model: Model, sampler: Sampler, cache: Cache, tokens: Array, lengths: Array
) -> tuple[Array, Cache]:
    """Reads tokens [B, T], and draws the one that follows each row."""
    logits, cache = model(tokens, cache, lengths=lengths, last_only=True)
    return sampler(logits[:, 0], cache.lengths), cache


_read_chunk = jax.jit(_advance, donate_argnames="cache")


@functools.partial(jax.jit, donate_argnames="cache")
def _decode_burst(
    model: Model, sampler: Sampler, cache: Cache, last: Array, budgets: Array
) -> tuple[Array, Cache]:
    """Continues each row from its `last` token, until it ends or has spent its budget."""

    def step(carry: Any) -> Any:
        index, active, last, drawn, cache = carry
        last, cache = _advance(model, sampler, cache, last[:, None], active.astype(jnp.int32))
        drawn = drawn.at[index].set(jnp.where(active, last, NO_TOKEN))
        active &= ~sampler.is_end[last] & (index + 1 < budgets)
        return index + 1, active, last, drawn, cache

    drawn = jnp.full((_MAX_BURST, len(last)), NO_TOKEN, jnp.int32)
    start = jnp.int32(0), budgets > 0, last, drawn, cache
    *_, drawn, cache = lax.while_loop(lambda carry: carry[1].any(), step, start)
    return drawn.T, cache


def chunk_sizes(length: int, batch: int) -> list[int]:
    """Full chunks, then the smallest one that holds the rest."""
    sizes = [size for size in _CHUNK_SIZES if size == 1 or size * batch <= _MAX_CHUNK_TOKENS]
    full, rest = divmod(length - 1, sizes[-1])
    return [sizes[-1]] * full + [next(size for size in sizes if size > rest)]


def capacity_for(tokens: int) -> int:
    """Rounds up to 512, or by under a quarter, so that similar requests share their programs."""
    unit = max(512, 1 << max(tokens.bit_length() - 3, 0))
    return -(-tokens // unit) * unit


class Engine:
    """Runs one batch of sequences. Its clocks leave compilation out."""

    def __init__(self, model: Model, sampler: Sampler, settings: Settings, tokens: int) -> None:
        # Without its tokenizer, a model shares programs with others of its architecture.
        self._fixed = dataclasses.replace(model, tokenizer=None), sampler
        self._cache = model.init_cache(
            len(sampler.seeds), capacity_for(tokens), dtype=settings.kv_dtype
        )
        self._settings = settings
        self._decode: jax.stages.Compiled | None = None
        self._burst = 1
        self.prompt_seconds = 0.0
        self.decode_seconds = 0.0

    def read(self, prompts: Sequence[Sequence[int]]) -> list[int]:
        """Reads the prompts, and draws the first token after each."""
        settings = self._settings
        threads = settings.threads if settings.threads_batch is None else settings.threads_batch
        lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        sizes = chunk_sizes(int(lengths.max()), len(prompts))
        padded = np.zeros((len(prompts), sum(sizes)), np.int32)
        for row, prompt in zip(padded, prompts, strict=True):
            row[: len(prompt)] = prompt

        programs = {
            size: self._compile(_read_chunk, threads, padded[:, :size], lengths)
            for size in dict.fromkeys(sizes)
        }
        first = np.zeros_like(lengths)
        for size in sizes:
            chunk, padded = np.split(padded, [size], axis=1)
            drawn, seconds = self._run(programs[size], chunk, lengths.clip(0, size))
            first = np.where(lengths > 0, drawn, first)
            lengths = lengths - size
            self.prompt_seconds += seconds
        return first.tolist()

    def decode(self, last: Sequence[int], room: Sequence[int]) -> list[list[int]]:
        """Draws some more tokens for each row: at most its `room`, and none after an end token."""
        budgets = np.array([min(count, self._burst) for count in room], np.int32)
        inputs = np.array(last, np.int32), budgets
        self._decode = self._decode or self._compile(_decode_burst, self._settings.threads, *inputs)
        drawn, seconds = self._run(self._decode, *inputs)
        self.decode_seconds += seconds
        rows = [row[row != NO_TOKEN].tolist() for row in drawn]
        steps = max(map(len, rows))
        self._burst = min(max(round(_BURST_SECONDS * steps / seconds), 1), _MAX_BURST)
        return rows

    def _compile(self, program: Any, threads: int | None, *inputs: Any) -> jax.stages.Compiled:
        with jaxops.options(threads=threads):
            return program.lower(*self._fixed, self._cache, *inputs).compile()

    def _run(self, program: jax.stages.Compiled, *inputs: Any) -> tuple[np.ndarray, float]:
        start = time.perf_counter()
        drawn, self._cache = program(*self._fixed, self._cache, *inputs)
        return np.asarray(drawn), time.perf_counter() - start
