"""What recurrent blocks share: their state, how ops find each sequence, and the convolution."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

import jaxops
from jaxops._core.export import exportable
from jaxops._models.blocks.state import Room, State, Tokens


@exportable
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RecurrentState(State):
    """Always float32, since a recurrence adds up its rounding errors."""

    # Joined by channels, the shards of `conv` would pass for a whole in another order.
    split_axes: ClassVar = {"conv": 1, "ssm": 1}

    conv: Array  # [R, W - 1, C]
    ssm: Any  # A matrix for each head, [R, H, ...]; or None.

    @classmethod
    def empty(
        cls, room: Room, conv_width: int, channels: int, heads: tuple[int, ...] = ()
    ) -> "RecurrentState":
        conv = jnp.zeros((room.rows, conv_width - 1, channels), jnp.float32)
        return cls(conv, jnp.zeros((room.rows, *heads), jnp.float32) if heads else None)


def _checks_drafts(tokens: Tokens) -> bool:
    return tokens.places is not None and tokens.places.dst_slots.ndim == 2


def is_stepwise(tokens: Tokens) -> bool:
    """Drafts too go token by token, so that each gets the bits of a decoding step."""
    return tokens.longest == 1 or _checks_drafts(tokens)


def sequences(tokens: Tokens) -> dict[str, Any]:
    """The keywords that tell an op where each sequence's tokens and state are."""
    given = (
        {"lengths": tokens.lengths} if tokens.longest == 1 else {"cu_seqlens": tokens.cu_seqlens}
    )
    if (places := tokens.places) is None:
        return given
    given |= {"slots": places.slots, "dst_slots": places.dst_slots}
    if _checks_drafts(tokens):
        given["slots"] = jnp.broadcast_to(places.slots[:, None], places.dst_slots.shape)
        given["num_accepted"] = jnp.ones_like(tokens.lengths)
    return given | {"has_initial_state": tokens.kv_lengths > tokens.lengths}


def convolve(
    state: Array,
    x: Array,
    weight: Array,
    bias: Array | None,
    tokens: Tokens,
    activation: str | None = "silu",
) -> tuple[Array, Array]:
    """A causal convolution of `x` [T, C], and its new state."""
    if not _checks_drafts(tokens):
        op: Any = jaxops.causal_conv1d_update if tokens.longest == 1 else jaxops.causal_conv1d
        return op(
            state=state, x=x, weight=weight, bias=bias, activation=activation, **sequences(tokens)
        )

    # To leave a state after each token, each is the end of a short sequence of its own.
    assert tokens.places
    owners, token, taps = tokens.places.owners, jnp.arange(len(x)), weight.shape[1]
    place = token - tokens.cu_seqlens[owners]
    lengths = jnp.where(owners >= 0, jnp.minimum(place + 1, taps), 0)
    y, state = jaxops.causal_conv1d(
        x.at[(token + 1 - lengths)[:, None] + jnp.arange(taps)].get(mode="clip"),
        weight,
        bias,
        activation=activation,
        state=state,
        lengths=lengths,
        slots=tokens.places.slots[owners],
        dst_slots=tokens.places.dst_slots[owners, place],
        has_initial_state=tokens.positions > place,
    )
    return y[token, lengths - 1], state
