"""Draws the tokens of a batch: reads its prompts, then decodes, with a draft or without."""

from collections.abc import Sequence

import numpy as np

from jaxops._generation import mesh, sampler, speculation
from jaxops._generation.runner import Runner, Setup
from jaxops._generation.settings import Settings
from jaxops._generation.stopwatch import Stopwatch
from jaxops._generation.transcript import NO_TOKEN, Transcript, shared_length
from jaxops._models import Model

_MAX_BURST = 64
_RESERVED_TOKENS = 16384  # A reply that may be longer gets its room as it grows.


def capacity_for(tokens: int) -> int:
    """Rounds up to 512, or by under a quarter, so that similar requests share their programs."""
    unit = max(512, 1 << max(tokens.bit_length() - 3, 0))
    return -(-tokens // unit) * unit


class Stats:
    def __init__(self, batch: int) -> None:
        self.prompt_seconds = self.decode_seconds = 0.0
        self.reused = np.zeros(batch, int)  # Tokens of each prompt that the cache already held.
        self.drafted, self.accepted = np.zeros((2, batch), int)


class Engine:
    """It can be started again, and then keeps what its caches hold of the new prompts."""

    def __init__(self, model: Model, settings: Settings, batch: int) -> None:
        agreed = mesh.agreement_for(model, settings.draft)
        self._stopwatch = Stopwatch(lambda: mesh.clock(agreed))
        depth = speculation.longest_draft(settings)
        verified = min(depth, speculation.LONGEST_PASS)
        chooser = sampler.create(settings, batch, model.config)
        setup = Setup(chooser, self._stopwatch, agreed, settings.cache_dtype, depth, verified)
        self._target = Runner(model, settings.target_threads, setup)
        self._speculator = speculation.create(model, self._target, settings, setup)
        self._runners = [self._target, *(self._speculator.runners if self._speculator else [])]
        self._most_per_step = max(_MAX_BURST, depth + 1)
        self._first_mu = np.full(batch, 2 * min(settings.tau, 1e38), np.float32)
        self._transcript = Transcript.of([[]] * batch * (1 + settings.is_guided), self._first_mu)
        self._readers: list[Runner] = []  # Those that have yet to read the prompts.
        self._most_tokens = 0
        self._burst = 1
        self._stats = Stats(batch)

    def start(self, rows: Sequence[Sequence[int]], most_tokens: int) -> Stats:
        """Takes the prompts, then any negative prompts, which grow to at most `most_tokens`.

        Returns:
            The counts that the following steps add to.
        """
        old, batch = self._transcript, len(self._first_mu)
        # The last token is read in any case, for its logits.
        shared = np.array([shared_length(old.row(i), row[:-1]) for i, row in enumerate(rows)])
        self._transcript = Transcript.of(rows, self._first_mu)
        # A conversation that outgrows its cache doubles it, since each size is compiled anew.
        self._most_tokens = max(most_tokens, 2 * old.capacity * (most_tokens > old.capacity))
        self._reserve(old.capacity)
        for runner in self._runners:
            runner.resume(self._transcript, shared.astype(np.int32))
        self._readers = list(self._runners)
        self._burst, self._stats = 1, Stats(batch)
        self._stats.reused += self._target.held[:batch]
        return self._stats

    def step(self, room: Sequence[int], seconds: float) -> list[list[int]]:
        """Works for about `seconds` or less, and returns the tokens that it drew for each prompt.

        A prompt gets at most its `room`, and nothing after an end token.
        """
        budgets = np.array([min(count, self._most_per_step) for count in room], np.int32)
        before, start = self._transcript, self._stopwatch.now()
        if self._readers:
            self._read(budgets > 0)
            self._stats.prompt_seconds += self._stopwatch.now() - start
        else:
            self._decode(budgets, seconds)
            self._stats.decode_seconds += self._stopwatch.now() - start
        drawn = self._transcript.since(before)
        if any(NO_TOKEN in tokens for tokens in drawn):
            raise ValueError(
                "the model's logits are NaN: its weights are damaged, or its keys and values are "
                "too large for float16 and need a cache of bf16 or f32"
            )
        return drawn

    def _read(self, active: np.ndarray) -> None:
        """Reads one chunk. The draft goes first, and the target's last chunk gives a token."""
        logits = self._readers[-1].read_chunk(self._transcript, active)
        if logits is not None and self._readers.pop() is self._target:
            self._transcript = self._target.draw(logits, self._transcript, active)

    def _decode(self, budgets: np.ndarray, seconds: float) -> None:
        self._reserve(self._transcript.capacity)
        for runner in self._runners:
            runner.make_room(self._transcript)
        before, start = self._transcript, self._stopwatch.now()
        if self._speculator:
            self._transcript, drafted, accepted = self._speculator.step(
                before, budgets, self._burst
            )
            self._stats.drafted += drafted
            self._stats.accepted += accepted
        else:
            self._transcript = self._target.decode(before, np.minimum(budgets, self._burst))
        speed = (self._transcript.lengths - before.lengths).max() / (self._stopwatch.now() - start)
        self._burst = min(max(round(seconds * speed), 1), _MAX_BURST)

    def _reserve(self, capacity: int) -> None:
        """Keeps to `capacity` if the next step fits in it."""
        length = int(self._transcript.lengths.max())
        if min(length + self._most_per_step, self._most_tokens) > capacity:
            capacity = capacity_for(min(length + max(length, _RESERVED_TOKENS), self._most_tokens))
        self._transcript = self._transcript.with_capacity(capacity)
