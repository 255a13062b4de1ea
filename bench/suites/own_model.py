"""SmolLM2 written plainly on the public ops, beside the runner on the same file."""

import functools
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

import jaxops
from bench.case import OURS, Case, Run
from bench.models import files, plain_llama
from bench.models.work import logit_error


class _Greedy:
    """Both pick their own tokens. The runner's logits are then taken after the plain model's."""

    def __init__(self, size: str, mix: str, prompt_length: int, steps: int) -> None:
        self._repo, self._mix, self._steps = f"HuggingFaceTB/SmolLM2-{size}-Instruct", mix, steps
        self._prompt = np.random.default_rng(0).integers(1000, 30000, (1, prompt_length), np.int32)
        self._picked: list[int] = []

    @functools.cached_property
    def _path(self) -> Path:
        return files.gguf(self._repo, self._mix)

    def plain(self) -> Run:
        model = plain_llama.load(self._path)

        def generate() -> jax.Array:
            tokens, logits = plain_llama.generate(*model, self._prompt, self._steps)
            self._picked = tokens.tolist()
            return logits.block_until_ready()

        return Run(generate)

    def runner(self) -> Run:
        model, prompt = jaxops.load(self._path), self._prompt[0].tolist()
        return Run(
            lambda: jaxops.generate(model, prompt, max_new_tokens=self._steps + 1, ignore_eos=True),
            lambda _: model(np.array([prompt + self._picked]), last_only=True)[0][0],
        )


def cases() -> Iterator[Case]:
    for size in ("135M", "360M"):
        for mix in ("q4_0", "q8_0"):
            for name, prompt_length, steps in ("decode 128", 1, 127), ("prompt 512", 512, 0):
                work = _Greedy(size, mix, prompt_length, steps)
                yield Case(
                    f"Plain SmolLM2-{size} {mix}, {name}",
                    {OURS: work.plain, "runner": work.runner},
                    tokens=prompt_length + steps,
                    tolerance=0.1,  # The last bits of a step change how the next rounds to int8.
                    error=logit_error,
                )
