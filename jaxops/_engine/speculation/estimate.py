"""How good drafts have been."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence

# What was seen counts half after 140 tokens, so a draft that was given up is tried again.
_FADING = 0.995

Drafts = list[list[int]]  # One for each request.


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens two sequences begin with in common."""
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


@dataclasses.dataclass
class Estimate:
    """A running mean that starts from a guess, and drifts back to it without evidence."""

    guess: float
    guess_weight: float  # In samples.
    total: float = 0.0
    samples: float = 0.0

    @property
    def value(self) -> float:
        return (self.guess * self.guess_weight + self.total) / (self.guess_weight + self.samples)

    @property
    def error(self) -> float:
        """The largest standard error that a mean of samples between 0 and 1 can have."""
        return 0.5 / math.sqrt(self.guess_weight + self.samples)

    def add(self, total: float, samples: float = 1) -> None:
        self.total += total
        self.samples += samples

    def fade(self, tokens: int) -> None:
        self.total *= _FADING**tokens
        self.samples *= _FADING**tokens
