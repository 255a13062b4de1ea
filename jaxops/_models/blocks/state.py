"""The tokens of one call, and what a block keeps of them for the next."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
from jax import Array
from jax.typing import DTypeLike

from jaxops._core.rows import picked
from jaxops._models.parallel import Shards
from jaxops._models.pytrees import pytree, static

UNLIMITED = 2**31 - 1


@pytree
class Places:
    """Where R sequences keep their states, in pools that they share.

    Attributes:
        pages: [R, columns], for each sliding window, and under 0 for layers without one.
        slots: [R], the recurrent state that each starts from, if it has earlier tokens.
        dst_slots: [R], where the state after its last token goes. To check drafts it is
            [R, longest], for the state after each token.
        owners: [T], the sequence of each token; -1 for padding. Only the engine needs it.
    """

    pages: dict[int, Array]
    slots: Array
    dst_slots: Array
    owners: Any


@pytree
class Rows:
    """B right-padded rows of equally many tokens, which are read whole and with no cache.

    Attributes:
        lengths: [B], the real tokens of each.
        segment_ids: [B, T / B], the sequence of each token; None if a row is one sequence.
    """

    lengths: Array
    segment_ids: Array | None


@pytree
class Tokens:
    """T new tokens of R sequences, packed one after another.

    Attributes:
        cu_seqlens: [R + 1]. Sequence i has the places `cu_seqlens[i]:cu_seqlens[i + 1]`.
        lengths: [R], its new tokens. They fill its places, except that in a decoding step every
            sequence has one place, and an idle one has a length of 0.
        kv_lengths: [R], all its tokens with the new ones; 0 if it has no new one.
        positions: [T], of each token in its sequence.
        is_real: [T], False for padding that the products may skip; or None.
        places: None if sequence i has row i of each state.
        longest: No length is greater; 1 in a decoding step.
        rows: How attention finds the sequences, if there is no cache.
    """

    cu_seqlens: Array
    lengths: Array
    kv_lengths: Array
    positions: Array
    is_real: Array | None
    places: Places | None
    longest: int = static()
    rows: Rows | None = None


@dataclasses.dataclass(frozen=True)
class Room:
    """What a cache must have room for, on one device.

    Attributes:
        dtype: Of keys and values.
    """

    rows: int
    capacity: int
    dtype: DTypeLike
    shards: Shards = dataclasses.field(default_factory=Shards)


class State:
    """A pytree. The first axis of every leaf is the sequence, or in a pool the page or slot."""

    split_axes: ClassVar[Mapping[str, int]]  # By field, the axis that shards divide.

    def take(self, rows: Array, lengths: Array) -> Self:
        """These `rows` of the sequences, which have these `lengths`."""
        return jax.tree.map(lambda x: picked(x, rows), self)
