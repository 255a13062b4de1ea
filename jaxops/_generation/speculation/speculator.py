"""The rounds of drafting and verifying."""

import dataclasses
from typing import Protocol

import jax
import numpy as np

import jaxops
from jaxops._generation.runner import Runner, Setup
from jaxops._generation.settings import Settings
from jaxops._generation.speculation import pacer
from jaxops._generation.speculation.draft_model import ModelDrafter, check_vocabulary
from jaxops._generation.speculation.ngram import NgramDrafter
from jaxops._generation.transcript import NO_TOKEN, Transcript, shared_length
from jaxops._models import Model

# A return to the host costs about a sixth of a small model's step. So plain steps run one more at a
# time for every _PATIENCE tokens that drafts did not help with.
_PATIENCE, _LONGEST_BURST = 4, 16
LONGEST_PASS = 15  # With the last token, as many as `attention` computes one by one.
_CATCHING_UP = 8  # After this many plain tokens, a draft's time is mostly that of reading them.


def _on_cpu_kernels() -> bool:
    info = jaxops.info()
    is_plain = info["implementation"] == "xla" or not info["kernels"]["cpu"]
    return jax.default_backend() == "cpu" and not is_plain


class Drafter(Protocol):
    """Each round calls `chances`, then perhaps `propose`, then `learn`."""

    guessed_cost: float  # Of a token, in plain steps of the target.
    runners: tuple[Runner, ...]

    def chances(self, transcript: Transcript) -> np.ndarray:
        """[B, K]: that a draft would be accepted up to each place; 0 where it has no token."""

    def propose(self, transcript: Transcript, lengths: np.ndarray) -> list[list[int]]: ...

    def learn(
        self, transcript: Transcript, drafts: list[list[int]], drawn: list[list[int]]
    ) -> None:
        """Is told what the target has `drawn`, with which `transcript` now ends."""


class Speculator:
    def __init__(
        self, target: Runner, drafter: Drafter, setup: Setup, fixed_length: int | None
    ) -> None:
        self._target, self._drafter, self._now = target, drafter, setup.stopwatch.now
        self._is_end = np.asarray(setup.sampler.is_end)
        self._fixed_length = fixed_length
        # Only the CPU's kernels give a checked token the bits of a plain step. Elsewhere the
        # clock must not choose between the two, or a call could give another text each time.
        self._pacer = (pacer.TimedPacer if _on_cpu_kernels() else pacer.Pacer)(drafter.guessed_cost)
        self._plain_tokens = 0  # Since the last draft.
        self._unhelped_tokens = 0  # Each accepted token halves it.
        self.runners = drafter.runners

    def step(
        self, transcript: Transcript, budgets: np.ndarray, burst: int
    ) -> tuple[Transcript, list[int], list[int]]:
        """One round, or up to `burst` plain steps. Also counts the tokens drafted and accepted."""
        active, chances = budgets > 0, self._drafter.chances(transcript)
        # The target adds a token of its own to every draft.
        chances = np.where(np.arange(1, chances.shape[1] + 1) < budgets[:, None], chances, 0)
        length = self._fixed_length or self._pacer.length(chances[active])
        lengths = np.count_nonzero(chances[:, :length], axis=1)
        if lengths.any():
            drafts = self._propose(transcript, lengths)
            longer = self._verify(transcript, drafts, active)
        else:
            drafts = [[] for _ in lengths]
            longer = self._decode(transcript, budgets, burst)
        drawn = longer.since(transcript)
        self._drafter.learn(longer, drafts, drawn)
        self._pacer.fade(max(map(len, drawn)))
        accepted = list(map(shared_length, drafts, drawn))
        self._unhelped_tokens = (self._unhelped_tokens + max(map(len, drawn))) >> max(accepted)
        return longer, list(map(len, drafts)), accepted

    def _propose(self, transcript: Transcript, lengths: np.ndarray) -> list[list[int]]:
        start = self._now()
        drafts = self._drafter.propose(transcript, lengths)
        if self._plain_tokens < _CATCHING_UP:
            self._pacer.drafted((self._now() - start) / max(map(len, drafts)))
        self._plain_tokens = 0
        return drafts

    def _verify(
        self, transcript: Transcript, drafts: list[list[int]], active: np.ndarray
    ) -> Transcript:
        """A draft too long for one pass takes several, for as long as it is right."""
        longest = max(map(len, drafts))
        width = min(self._fixed_length or pacer.width_for(longest), LONGEST_PASS)
        longer, start = transcript, self._now()
        for first in range(0, longest, width + 1):
            pairs = zip(drafts, longer.since(transcript), strict=True)
            active = active & [self._is_going(draft, drawn, first) for draft, drawn in pairs]
            if active.any():
                rest = [(draft[first:] + [NO_TOKEN] * width)[:width] for draft in drafts]
                longer = self._target.verify(longer, np.array(rest, np.int32), active)
        if not self._fixed_length:
            self._pacer.verified(width, self._now() - start)
        return longer

    def _is_going(self, draft: list[int], drawn: list[int], count: int) -> bool:
        """Whether `count` tokens of the draft were accepted, and the reply has not ended."""
        return shared_length(draft, drawn) == count and not self._is_end[drawn].any()

    def _decode(self, transcript: Transcript, budgets: np.ndarray, burst: int) -> Transcript:
        most = min(1 + self._unhelped_tokens // _PATIENCE, _LONGEST_BURST)
        most = 1 if self._fixed_length else self._pacer.burst(most, burst)
        start = self._now()
        longer = self._target.decode(transcript, np.minimum(budgets, most))
        steps = int((longer.lengths - transcript.lengths).max())
        self._pacer.decoded((self._now() - start) / steps)
        self._plain_tokens += steps
        return longer


def longest_draft(settings: Settings) -> int:
    if settings.draft is None:
        return 0
    return pacer.WIDTHS[-1] if settings.draft_tokens is None else int(settings.draft_tokens)


def create(model: Model, target: Runner, settings: Settings, setup: Setup) -> Speculator | None:
    longest = longest_draft(settings)
    drafter: Drafter = NgramDrafter(longest)
    if isinstance(settings.draft, Model):
        check_vocabulary(model, settings.draft)
        own = dataclasses.replace(setup, verified=0)
        drafter = ModelDrafter(Runner(settings.draft, settings.draft_threads, own), longest)
    fixed_length = None if settings.draft_tokens is None else longest
    return Speculator(target, drafter, setup, fixed_length) if longest else None
