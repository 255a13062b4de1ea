"""Reading a prompt and decoding, in a form that every engine can be given."""

from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np

import jaxops
from bench.case import Run, relative_error
from jaxops._models.blocks import Experts

# Prose that every Python has.
TEXT = " ".join(" ".join(topics[name] for name in ("execmodel", "objects", "calls")).split())


def logit_error(answer: np.ndarray, ours: np.ndarray) -> float:
    """Leaves out a shift of all logits, which changes no probability."""
    return relative_error(answer - answer.mean(), ours - ours.mean())


class Work:
    """Reads `prompt_length` random tokens, then decodes greedily for `steps` steps.

    The peers pick each token too, but are then fed the one that jaxops picked. All engines thus
    read the same sequence, and their last logits can be compared.
    """

    def __init__(self, load: Callable[[], Any], prompt_length: int, steps: int) -> None:
        self._load, self._steps = load, steps
        self._prompt = np.random.default_rng(0).integers(1000, 30000, prompt_length).tolist()
        self._picked = self._prompt[:1] * steps  # Until jaxops has run.
        self.context: list[int] = []  # What a peer has read before its time starts.
        self.tokens = prompt_length + steps
        self.name = f"{'decode' if steps else 'prompt'} {self.tokens}"

    @property
    def inputs(self) -> list[list[int]]:
        """What a peer reads in each of its calls."""
        return [self._prompt, *([token] for token in self._picked)]

    def ours(self) -> Run:
        model = self._load()

        def generate() -> None:
            settings = {"max_new_tokens": self._steps + 1, "ignore_eos": True}
            self._picked = jaxops.generate(model, self._prompt, **settings).tokens[:-1]

        # These models' heads are their embedding tables, so a step without experts reads all.
        reads_all = self._steps and not any(model.config.each(Experts))
        weights = sum(x.nbytes for x in jax.tree.leaves(model)) if reads_all else 0
        note = "the whole of `generate`"
        return Run(generate, self._last_logits, note=note, bytes=weights * self.tokens)

    def _last_logits(self, _: None) -> np.ndarray:
        return np.asarray(self._load()([self._prompt + self._picked], last_only=True)[0])


class LateWork(Work):
    """Times only the steps, so they start from a context as long as the prompt."""

    def __init__(self, load: Callable[[], Any], prompt_length: int, steps: int) -> None:
        super().__init__(load, prompt_length, steps)
        self.context, self.tokens = self._prompt, steps
        self.name = f"decode {steps} after {prompt_length}"

    @property
    def inputs(self) -> list[list[int]]:
        return super().inputs[1:]

    def ours(self) -> Run:
        pieces: Any = None

        def read_prompt() -> None:
            nonlocal pieces
            settings = {"max_new_tokens": self._steps + 1, "ignore_eos": True}
            pieces = jaxops.stream(self._load(), self._prompt, **settings)
            next(pieces)

        def decode() -> None:
            list(pieces)
            self._picked = pieces.completion.tokens[:-1]

        return Run(decode, self._last_logits, reset=read_prompt, note="`stream`, after the prompt")
