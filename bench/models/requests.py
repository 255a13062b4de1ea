"""Many prompts with their replies, in a form that every engine can be given."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import jaxops
from bench.case import Run


def random_prompts(lengths: Sequence[int], seed: int = 0) -> list[list[int]]:
    rng = np.random.default_rng(seed)
    return [rng.integers(1000, 30000, length).tolist() for length in lengths]


class Requests:
    """Greedy replies to random prompts. A peer is fed those of jaxops, and says how good each
    token was by its own logits."""

    def __init__(
        self, load: Callable[[], Any], prompt_lengths: Sequence[int], new_tokens: Sequence[int]
    ) -> None:
        self._load = load
        self.prompts, self.new_tokens = random_prompts(prompt_lengths), new_tokens
        self.replies = [[0] * count for count in new_tokens]  # Until jaxops has run.

    @property
    def end_tokens(self) -> list[int]:
        return list(self._load().config.end_tokens)

    def ours(self) -> Run:
        model, overrides = self._load(), [{"max_new_tokens": count} for count in self.new_tokens]

        def generate() -> None:
            completions = jaxops.generate(model, self.prompts, overrides=overrides, ignore_eos=True)
            self.replies = [completion.tokens for completion in completions]

        return Run(generate, lambda _: np.zeros(0), note="the whole of `generate`")
