"""The tokens of one call, and what a block keeps of them for the next."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Self

import jax
from jax import Array
from jax.typing import DTypeLike

from jaxops._core.rows import picked
from jaxops._models.parallel import Shards
from jaxops._models.pytrees import pytree, static

UNLIMITED = 2**31 - 1


@pytree
class Tokens:
    """T new tokens of R sequences, packed one after another.

    Attributes:
        cu_seqlens: [R + 1]. Sequence i has the places `cu_seqlens[i]:cu_seqlens[i + 1]`.
        lengths: [R], its new tokens. They fill its places, except that in a decoding step every
            sequence has one place, and an idle one has a length of 0.
        kv_lengths: [R], all its tokens with the new ones; 0 if it has no new one.
        positions: [T], of each token in its sequence.
        longest: No length is greater; 1 in a decoding step.
        are_drafts: Whether `State.accepting` will follow, to say how many of them stand.
    """

    cu_seqlens: Array
    lengths: Array
    kv_lengths: Array
    positions: Array
    longest: int = static()
    are_drafts: bool = static()


@dataclasses.dataclass(frozen=True)
class Room:
    """What a cache must have room for, on one device.

    Attributes:
        dtype: Of keys and values.
        undo: The most tokens that are ever taken back.
        drafts: The most tokens that follow a sequence's first in a call whose tokens `are_drafts`.
    """

    rows: int
    capacity: int
    dtype: DTypeLike
    undo: int = 0
    drafts: int = 0
    shards: Shards = dataclasses.field(default_factory=Shards)


class State:
    """A pytree. The first axis of every leaf is the sequence, except in a room for drafts."""

    split_axes: ClassVar[Mapping[str, int]]  # By field, the axis that shards divide.

    @property
    def reach(self) -> int:
        """How many of a sequence's last tokens it can forget by being told a shorter length."""
        return 0

    def accepting(self, counts: Array) -> Self:
        """After a call whose tokens `are_drafts`, keeps each sequence's first `counts`."""
        return self

    def grown(self, capacity: int) -> Self:
        return self

    def take(self, rows: Array, lengths: Array) -> Self:
        """These `rows` of the sequences, which have these `lengths`."""
        return jax.tree.map(lambda x: picked(x, rows), self)
