"""Chooses the draft length that promises the most tokens per second."""

import math

import numpy as np

from jaxops._engine.speculation.estimate import Estimate

# The cost of checking is estimated for drafts of up to each of these lengths.
_WIDTHS = (1, 3, 7, 15)
# A draft must promise this much, since the costs leave out the host's work between rounds.
_LEAST_SPEEDUP = 1.1


def _width_for(length: int) -> int:
    return next(width for width in _WIDTHS if width >= length)


class Pacer:
    """Costs are guessed, in units of one plain step."""

    def __init__(self, drafting_cost: float) -> None:
        self._drafting = Estimate(drafting_cost, guess_weight=0.25)  # Per token.
        self._verifying = {width: Estimate(1 + 0.08 * width, guess_weight=0.5) for width in _WIDTHS}

    def length(self, chances: np.ndarray) -> int:
        """`chances` [rows, K] are those of each row's draft being accepted up to each place."""
        speeds = [_LEAST_SPEEDUP]
        for length, gain in enumerate(np.cumsum(chances.mean(axis=0)).tolist(), start=1):
            cost = self._verifying[_width_for(length)].value + length * self._drafting.value
            speeds.append((1 + gain) / cost)
        return speeds.index(max(speeds))

    def decoded(self, seconds_per_step: float) -> None: ...

    def drafted(self, seconds_per_token: float) -> None: ...

    def verified(self, length: int, seconds: float) -> None: ...

    def fade(self, tokens: int) -> None:
        for estimate in self._drafting, *self._verifying.values():
            estimate.fade(tokens)


class TimedPacer(Pacer):
    """Costs are measured as generation goes."""

    _step_seconds = math.inf

    def length(self, chances: np.ndarray) -> int:
        return 0 if self._step_seconds == math.inf else super().length(chances)

    def decoded(self, seconds_per_step: float) -> None:
        # Disturbances only ever add time, so the estimate falls at once and rises slowly.
        self._step_seconds = min(seconds_per_step, 0.75 * self._step_seconds + seconds_per_step / 4)

    def drafted(self, seconds_per_token: float) -> None:
        self._drafting.add(seconds_per_token / self._step_seconds)

    def verified(self, length: int, seconds: float) -> None:
        self._step_seconds = min(self._step_seconds, seconds)
        self._verifying[_width_for(length)].add(seconds / self._step_seconds)
