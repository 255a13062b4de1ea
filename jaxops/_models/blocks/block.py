"""What every block is, and the residual stream that it reads from and writes to."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

from jax import Array

from jaxops._models.blocks.linear import Linear
from jaxops._models.blocks.norm import RMSNorm
from jaxops._models.blocks.state import Room, State, Tokens
from jaxops._models.parallel import Shards
from jaxops._models.recomputing import recomputed


class Earlier(NamedTuple):
    """What the decoder has computed when it comes to a block."""

    states: Sequence[State | None]  # The new ones, of the blocks before it.
    layer_input: Array | None  # Its layer's, if the model has those.


@dataclasses.dataclass(frozen=True)
class Stream:
    """The hidden states `h` [T, width] as a `block` meets them: between its norms."""

    h: Array
    block: "Block"
    norm_weights: tuple[Any, Any]
    factor: float  # Multiplies what the block adds.
    shards: Shards
    is_real: Array | None  # [T]. The products skip the rest.
    borrowed: Any
    keeps_only_inputs: bool  # Of its products, for a backward pass.

    def normed(self) -> Array:
        return self.block.norm(self.norm_weights[0], self.h)

    def plus(self, output: Array) -> Array:
        """The new hidden states, from the block's whole output."""
        norm = self.block.post_norm
        return self.h + self.factor * (norm(self.norm_weights[1], output) if norm else output)

    def read(self, linear: Linear) -> Array:
        """`linear(self.normed())`, in one kernel if there is one."""
        if type(norm := self.block.norm) is RMSNorm:
            return self._product(linear, self.h, {"norm": self.norm_weights[0]}, eps=norm.eps)
        return self._product(linear, self.normed(), {})

    def write(self, linear: Linear, x: Array, **steps: Any) -> Array:
        """`self.plus(linear(x))`, likewise. On a mesh, each device has one term of the product."""
        if self.shards.count > 1:
            y = self.shards.sum(self._product(Linear(linear.matrices, None), x, {}, **steps))
            return self.plus(y if linear.bias is None else y + linear.bias)
        if self.block.post_norm:
            return self.plus(self._product(linear, x, {}, **steps))
        return self._product(linear, x, {"residual": self.h}, factor=self.factor, **steps)

    def _product(self, linear: Linear, x: Array, arrays: dict[str, Any], **steps: Any) -> Array:
        def product(x: Array, linear: Linear, arrays: dict[str, Any]) -> Array:
            return linear(x, **arrays, **steps)

        # A backward pass then repeats only the norm and the activation, which are cheap.
        arguments = x, linear, arrays | {"where": self.is_real}
        return recomputed(product, *arguments) if self.keeps_only_inputs else product(*arguments)


@dataclasses.dataclass(frozen=True)
class Block(abc.ABC):
    """The settings of one step `h += post_norm(f(norm(h)))`. Weights and state are passed in."""

    is_recurrent: ClassVar = False  # Whether its state has one size, however long the sequence.

    norm: RMSNorm
    post_norm: RMSNorm | None = dataclasses.field(default=None, kw_only=True)

    @abc.abstractmethod
    def parameters(self, width: int) -> dict[str, Any]:
        """A pytree of `Parameter`s. Its weights come back in the same form."""

    def within(self, capacity: int) -> Self:
        """As it runs on a cache with room for so many tokens."""
        return self

    def empty_state(self, room: Room) -> State | None:
        return None

    def state_without_cache(self, room: Room) -> Any:
        """What it is given for `tokens.rows`. The `room` has one row, which nothing writes."""
        return self.empty_state(room)

    def borrowed(self, earlier: Earlier) -> Any:
        """What it needs beside its own state. The stream brings that to it."""
        return None

    @abc.abstractmethod
    def __call__(
        self, weights: dict[str, Any], stream: Stream, state: Any, tokens: Tokens
    ) -> tuple[Array, Any]:
        """The new hidden states, and the new state."""
