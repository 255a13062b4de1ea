"""Drafts with no model: what followed the last tokens when they came up before."""

from collections.abc import Sequence

import numpy as np

from jaxops._engine.request import Request
from jaxops._engine.speculation.estimate import Drafts, Estimate, shared_length

# How often a match of 1, 2 to 3, 4 to 7, 8 to 15, and 16 or more tokens goes on for one more.
_GUESSES = (0.25, 0.45, 0.65, 0.8, 0.92)
_LONGEST_MATCH = 2 ** (len(_GUESSES) - 1)


def continuation(tokens: np.ndarray, length: int) -> tuple[list[int], int]:
    """What followed the latest of the longest matches of the end, and that match's length."""
    ends, matched = np.arange(1, len(tokens)), 0
    while matched < min(_LONGEST_MATCH, len(tokens)):
        longer = ends[(ends > matched) & (tokens[ends - matched - 1] == tokens[-matched - 1])]
        if not longer.size:
            break
        ends, matched = longer, matched + 1
    # A match near the end means that the text repeats, and so does the draft.
    return (np.resize(tokens[ends[-1] :], length).tolist() if matched else []), matched


class NgramDrafter:
    """Looking up is free, so it learns how good its drafts are even while none is used."""

    guessed_cost = 0.0
    seconds_per_token: float | None = None

    def __init__(self, longest: int) -> None:
        self._longest = longest
        self._rates = [Estimate(guess, guess_weight=4) for guess in _GUESSES]
        self._found: list[tuple[list[int], int]] = []

    def chances(self, requests: Sequence[Request]) -> np.ndarray:
        rows = (np.array(request.sequences[0].tokens) for request in requests)
        self._found = [continuation(row, self._longest) for row in rows]
        rates = np.zeros((len(requests), self._longest))
        for row, (draft, matched) in zip(rates, self._found, strict=True):
            row[: len(draft)] = [self._rate(matched + place).value for place in range(len(draft))]
        return rates.cumprod(axis=1)

    def propose(self, requests: Sequence[Request], most: list[int], aim: int | None) -> Drafts:
        return [draft[:n][:aim] for (draft, _), n in zip(self._found, most, strict=True)]

    def learn(self, drafts: Drafts, drawn: list[list[int]]) -> None:
        for rate in self._rates:
            rate.fade(max(map(len, drawn)))
        for (draft, matched), tokens in zip(self._found, drawn, strict=True):
            right = shared_length(draft, tokens)
            for place in range(min(right + 1, len(draft), len(tokens))):
                self._rate(matched + place).add(place < right)

    def _rate(self, matched: int) -> Estimate:
        return self._rates[min(matched, _LONGEST_MATCH).bit_length() - 1]
