"""The tokens of a batch so far."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._models.pytrees import pytree

NO_TOKEN = -1


def shared_length(first: Any, second: Any) -> int:
    """How many tokens two sequences begin with in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differences[0]) if differences.size else length


@pytree
class Transcript:
    """Prompts and what has been drawn after them. Between programs its arrays are NumPy's.

    It has a row for each of B prompts. With guidance, a row for each negative prompt follows, and
    every token is appended to both.
    """

    tokens: Any  # [rows, capacity]
    lengths: Any  # [rows]
    prompt_lengths: Any  # [B]
    mu: Any  # [B]: mirostat's state.

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]], mu: np.ndarray) -> "Transcript":
        lengths = np.array([len(row) for row in rows], np.int32)
        tokens = np.zeros((len(rows), lengths.max(initial=0)), np.int32)
        for padded, row in zip(tokens, rows, strict=True):
            padded[: len(row)] = row
        return cls(tokens, lengths, lengths[: len(mu)], mu)

    def with_capacity(self, capacity: int) -> "Transcript":
        if capacity == self.capacity:
            return self
        padding = [(0, 0), (0, capacity - self.capacity)]
        return dataclasses.replace(self, tokens=np.pad(self.tokens, padding))

    @property
    def capacity(self) -> int:
        return self.tokens.shape[1]

    @property
    def batch(self) -> int:
        return len(self.mu)

    def in_every_row(self, values: Any) -> Any:
        """Repeats the prompts' values [B, ...] for their negative prompts, if they have any."""
        copies = len(self.lengths) // self.batch
        return values.__array_namespace__().concat([values] * copies)

    def last(self) -> Array:
        """[rows, 1]"""
        return jnp.take_along_axis(self.tokens, self.lengths[:, None] - 1, axis=1, mode="clip")

    def reply_lengths(self) -> Array:
        return self.lengths[: self.batch] - self.prompt_lengths

    def recent(self, counts: Array) -> Array:
        """The last `counts` [B] tokens of each prompt with its reply, among NO_TOKENs."""
        age = self.lengths[: self.batch, None] - jnp.arange(self.capacity)[None]
        return jnp.where((age > 0) & (age <= counts[:, None]), self.tokens[: self.batch], NO_TOKEN)

    def appended(self, tokens: Array, mu: Array, active: Array) -> "Transcript":
        # Inactive rows write past their end, where it does not matter.
        ends = jnp.arange(len(self.lengths)), self.lengths
        return dataclasses.replace(
            self,
            tokens=self.tokens.at[ends].set(self.in_every_row(tokens), mode="drop"),
            lengths=self.lengths + self.in_every_row(active).astype(jnp.int32),
            mu=jnp.where(active, mu, self.mu),
        )

    def row(self, index: int) -> np.ndarray:
        return self.tokens[index, : self.lengths[index]]

    def since(self, earlier: "Transcript") -> list[list[int]]:
        """The tokens that each of the B prompts has gained."""
        return [self.row(i)[earlier.lengths[i] :].tolist() for i in range(self.batch)]
