"""Seeded random arguments, for tests that compare kernels with plain JAX."""

import functools

import jax
import numpy as np

import jaxops
from tests.support import FLOATS

WILD = [-(2**40), -(2**31), -1, 0, 2**31 - 1, 2**32 + 1]


class Draws:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def maybe(self, value, chance=0.4):
        return value if self.rng.random() < chance else None

    def size(self, most):
        """From 0 to `most`, with 0 and 1 more often than their share on long axes."""
        chance = self.rng.random()
        return 0 if chance < 0.04 else 1 if chance < 0.12 else int(self.rng.integers(most)) + 1

    def integers(self, most, *shape):
        """From 0 to `most`, and a fifth of them wild."""
        tame = self.rng.integers(most + 1, size=shape)
        return np.where(self.rng.random(shape) < 0.2, self.rng.choice(WILD, shape), tame)

    def floats(self, shape, dtype=None, special=(0,), share=0.002):
        """Unit normal, but for a share of `special` values."""
        x = self.rng.standard_normal(shape, np.float32)
        replaced = self.rng.random(shape) < share
        x[replaced] = self.rng.choice(special, replaced.sum())
        with np.errstate(over="ignore"):
            return x.astype(dtype or self.pick(*FLOATS))


@functools.cache
def by_plain_jax(problem, seed):
    """The result of the call that `problem(seed)` makes, computed once for all the kernels."""
    with jaxops.options(implementation="xla"):
        return jax.device_get(problem(seed)())
