"""What every block is, and the residual stream that it reads from and writes to."""

import abc
import dataclasses
from typing import Any, ClassVar

from jax import Array

from jaxops._models.blocks.linear import Linear
from jaxops._models.blocks.norm import RMSNorm
from jaxops._models.blocks.state import Room, State, Tokens
from jaxops._models.parallel import Shards


@dataclasses.dataclass(frozen=True)
class Stream:
    """The hidden states `h` [T, width] as a block meets them: behind its norm."""

    h: Array
    norm: RMSNorm
    norm_weights: Any
    factor: float  # Multiplies what the block adds.
    shards: Shards
    is_real: Array | None  # [T]. The products skip the rest.

    def normed(self) -> Array:
        return self.norm(self.norm_weights, self.h)

    def plus(self, term: Array) -> Array:
        """The new hidden states, from this device's `term` of the block's output."""
        return self.h + self.factor * self.shards.sum(term)

    def read(self, linear: Linear) -> Array:
        """`linear(self.normed())`, in one kernel if there is one."""
        if type(self.norm) is RMSNorm:
            return linear(self.h, norm=self.norm_weights, eps=self.norm.eps, where=self.is_real)
        return linear(self.normed(), where=self.is_real)

    def write(self, linear: Linear, x: Array, **steps: Any) -> Array:
        """`self.plus(linear(x))`, likewise."""
        steps["where"] = self.is_real
        if self.shards.count == 1:
            return linear(x, residual=self.h, factor=self.factor, **steps)
        h = self.plus(Linear(linear.matrices, None)(x, **steps))
        return h if linear.bias is None else h + self.factor * linear.bias


@dataclasses.dataclass(frozen=True)
class Block(abc.ABC):
    """The settings of one step `h += f(norm(h))`. Its weights and its state are passed in."""

    is_recurrent: ClassVar = False  # Whether its state has one size, however long the sequence.

    norm: RMSNorm

    @abc.abstractmethod
    def parameters(self, width: int) -> dict[str, Any]:
        """A pytree of `Parameter`s. Its weights come back in the same form."""

    def empty_state(self, room: Room) -> State | None:
        return None

    @abc.abstractmethod
    def __call__(
        self, weights: dict[str, Any], stream: Stream, state: Any, tokens: Tokens
    ) -> tuple[Array, Any]:
        """The new hidden states, and the new state."""
