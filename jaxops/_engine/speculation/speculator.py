"""Decides for each step whether to draft, and how far."""

import collections
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from jaxops._engine.request import Request
from jaxops._engine.runner import Outcome, Runner
from jaxops._engine.scheduling import Turn
from jaxops._engine.speculation import pacer
from jaxops._engine.speculation.estimate import Drafts, shared_length

# A return to the host costs about a sixth of a small model's step. So plain steps run one more at a
# time for every _PATIENCE tokens that drafts did not help with.
_PATIENCE, _LONGEST_BURST = 4, 16


class Drafter(Protocol):
    """Each round calls `chances`, then perhaps `propose`, then `learn`."""

    guessed_cost: float  # Of a token, in plain steps of the target.
    seconds_per_token: float | None  # Of the last proposal, if that says anything.

    def chances(self, requests: Sequence[Request]) -> np.ndarray:
        """[B, K]: that a draft would be accepted up to each place; 0 where it has no token."""

    def propose(self, requests: Sequence[Request], most: list[int], aim: int | None) -> Drafts:
        """Drafts of each request's `most` tokens; or of about `aim`, if that is given and less."""

    def learn(self, drafts: Drafts, drawn: list[list[int]]) -> None:
        """Is told what the target has `drawn`, with which the requests now end."""


class Speculator:
    """A step in which all requests decode is a `draft`, the target's pass, and a `learn`."""

    def __init__(self, target: Runner, drafter: Drafter, has_fixed_length: bool) -> None:
        self._target, self._drafter, self._has_fixed_length = target, drafter, has_fixed_length
        kind = pacer.TimedPacer if target.is_exact else pacer.Pacer
        # Checking costs more in a larger batch, so each power of two has its own estimates.
        self._pacers = collections.defaultdict[int, pacer.Pacer](lambda: kind(drafter.guessed_cost))
        self._unhelped_tokens = 0  # Each accepted token halves it.
        self._earlier: list[int] = []  # How many draws each request had before this step.

    @property
    def longest_burst(self) -> int:
        """Of plain steps, if nothing is drafted."""
        most = min(1 + self._unhelped_tokens // _PATIENCE, _LONGEST_BURST)
        return 1 if self._has_fixed_length else most

    def draft(self, turns: Sequence[Turn[Request]]) -> bool:
        """Adds drafts to the turns where that pays, and says whether it did."""
        self._earlier = [len(turn.job.draws) for turn in turns]
        requests, timing = [turn.job for turn in turns], self._pacers[len(turns).bit_length()]
        chances = self._drafter.chances(requests)
        # The target adds a token of its own to every draft.
        room = np.minimum([request.room for request in requests], self._target.share_of_check())
        chances = np.where(np.arange(1, chances.shape[1] + 1) < room[:, None], chances, 0)
        aim = None if self._has_fixed_length else timing.length(chances)
        if aim == 0 or not any(most := np.count_nonzero(chances, axis=1).tolist()):
            return False
        for turn, draft in zip(turns, self._drafter.propose(requests, most, aim), strict=True):
            allowed = turn.job.matcher.count_allowed(draft) if turn.job.matcher else len(draft)
            count = self._target.cache_of(turn).stretch(turn, allowed)
            turn.draws, turn.is_tentative = 1 + count, count > 0
            for piece in turn.pieces:
                piece.ids.extend(draft[:count])
        if self._drafter.seconds_per_token:
            timing.drafted(self._drafter.seconds_per_token)
        return any(turn.is_tentative for turn in turns)

    def learn(self, turns: Sequence[Turn[Request]], outcome: Outcome) -> None:
        drafts = [turn.pieces[0].ids[1:].tolist() for turn in turns]
        pairs = zip(turns, self._earlier, strict=True)
        drawn = [[draw.token for draw in turn.job.draws[count:]] for turn, count in pairs]
        accepted, most = list(map(shared_length, drafts, drawn)), max(map(len, drawn))
        for turn, draft, count in zip(turns, drafts, accepted, strict=True):
            turn.job.stats.drafted += len(draft)
            turn.job.stats.accepted += count
        timing = self._pacers[len(turns).bit_length()]
        if length := max(map(len, drafts)):
            timing.verified(length, outcome.seconds)
        else:
            timing.decoded(outcome.seconds / max(map(len, outcome.draws.values())))
        timing.fade(most)
        self._drafter.learn(drafts, drawn)
        self._unhelped_tokens = (self._unhelped_tokens + most) >> max(accepted)
