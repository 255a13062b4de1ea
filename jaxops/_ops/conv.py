"""Mamba's depthwise causal convolution."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.backward import Backward
from jaxops._core.dispatch import Kernel, one_kind
from jaxops._core.op import Op, public
from jaxops._core.rows import where
from jaxops._ops import sequence_arguments as arguments
from jaxops._ops.sequence_arguments import SequenceKeywords
from jaxops._ops.sequences import Sequences, reference


def _convolve(
    sequences: Sequences, x: Array, state: Array, weight: Array, bias: Array | None, silu: bool
) -> tuple[Array, Array]:
    dtype = checks.sum_dtype(x, state)
    past, columns = weight.shape[1] - 1, state.shape[1]
    history = sequences.read(state).astype(dtype)
    if sequences.accepted is None:
        history, dropped = history[:, :past], sequences.length
    else:
        start = jnp.minimum(sequences.accepted, columns - past)
        history = jax.vmap(lambda h, i: lax.dynamic_slice_in_dim(h, i, past))(history, start)
        dropped = jnp.ones_like(sequences.length)
    tokens = where(sequences.real, x.astype(dtype))

    def inputs(owner: Array, place: Array) -> Array:
        """Entry `place` of a sequence's history followed by its tokens."""
        index = sequences.begin[owner] + place - past
        new = jnp.take(lax.collapse(tokens, 0, 2), index, axis=0, mode="clip")
        if past == 0:
            return new
        return where(place < past, history[owner, jnp.clip(place, 0, past - 1)], new)

    if sequences.packed:
        taps = [inputs(sequences.owner, sequences.position + k) for k in range(past)] + [tokens]
    else:
        joined = jnp.concatenate([history, tokens], axis=1)
        taps = [joined[:, k : k + x.shape[1]] for k in range(past + 1)]
    y = jnp.zeros((), dtype) if bias is None else bias.astype(dtype)
    for k, tap in enumerate(taps):
        y += tap * weight[:, k].astype(dtype)

    place = dropped[:, None] + jnp.arange(columns, dtype=jnp.int32)
    kept = inputs(jnp.arange(sequences.count, dtype=jnp.int32)[:, None], place)
    state = sequences.write(state, kept, place < past + sequences.length[:, None])
    return jax.nn.silu(y) if silu else y, state


_OPERANDS = (
    "x: ... r t c, state: ... slots s c, own_state: ... s c, weight: c w, bias: c, "
    f"{arguments.OPERANDS} -> r t c"
)
_reference = reference(_OPERANDS, _convolve)
_prefill, _update = (
    Op(
        name,
        _OPERANDS,
        _reference,
        split="c",
        kernels={"cuda": Kernel(kind=one_kind)},
        aliases=arguments.ALIASES,
        expanded=["x"],
        backward=backward,
    )
    for name, backward in {
        "causal_conv1d": Backward("x state own_state weight bias"),
        "causal_conv1d_update": None,
    }.items()
)


@public
def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    state: ArrayLike | None = None,
    implementation: str | None = None,
    **sequences: Unpack[SequenceKeywords],
) -> tuple[Array, Array]:
    """Convolves each channel with its own W taps, the last of which meets the newest token.

    Args:
        x: [b, L, C], or [T, C] with `cu_seqlens`.
        weight: [C, W].
        bias: [C].
        activation: None or "silu".
        state: [slots, W-1 or more, C]: the inputs that came before, oldest first, in its first
            W-1 columns. None starts from zeros, with a row per sequence in the dtype of `x`.
        implementation: "xla", "native", or None for the fastest.
        **sequences: `lengths`, `cu_seqlens`, `slots`, `dst_slots` and `has_initial_state`, as
            `mamba_chunk_scan` describes them.

    Returns:
        y, shaped and typed like `x`, and the new state.
    """
    return _call(_prefill, state, x, weight, bias, activation, None, implementation, sequences)


@public
def causal_conv1d_update(
    state: ArrayLike | None,
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    num_accepted: Any = None,
    implementation: str | None = None,
    **sequences: Unpack[SequenceKeywords],
) -> tuple[Array, Array]:
    """`causal_conv1d` for decoding: `x` may also be one token, [b, C], and drafts can be undone.

    Args:
        num_accepted: [b], how many tokens of the previous call stood; 1 after a prefill. With it,
            a call of up to K+1 tokens needs a state of W-1+K columns. It reads its history from
            column `num_accepted - 1` on, and stores all of that but the oldest, then its tokens.

    The other arguments and the results are those of `causal_conv1d`.
    """
    return _call(
        _update, state, x, weight, bias, activation, num_accepted, implementation, sequences
    )


def _call(
    op: Op,
    state: Any,
    x: Any,
    weight: Any,
    bias: Any,
    activation: str | None,
    num_accepted: Any,
    implementation: str | None,
    keywords: SequenceKeywords,
) -> tuple[Array, Array]:
    if activation not in (None, "silu"):
        raise ValueError(f"{op.name}: activation must be None or 'silu', got {activation!r}")
    x, weight = checks.floats(op.name, "x", x), checks.floats(op.name, "weight", weight)
    arrays = {"x": x, "weight": weight} | checks.given_floats(op.name, bias=bias, state=state)
    axes = arguments.token_axes(keywords, one_token=op is _update and x.ndim == 2)
    shapes = f"x: {axes} C, weight: C W, bias: C, state: slots columns C"
    arguments.check_shapes(op.name, shapes, arrays)
    channels, width = weight.shape
    if width == 0:
        raise ValueError(f"{op.name}: weight must have at least one tap, got {list(weight.shape)}")
    state = arrays.get("state")
    drafts = max(x.shape[1] - 1, 0) if num_accepted is not None and axes == "b L" else 0
    columns = width - 1 + drafts
    if state is not None and state.shape[1] < columns:
        raise ValueError(
            f"{op.name}: state must have at least {columns} columns for {width} taps and "
            f"{drafts} draft tokens, got {list(state.shape)}"
        )
    batch = arguments.read_batch(op.name, x, axes, state, keywords, num_accepted)
    if state is None:
        arrays["state"] = jnp.zeros((batch.count, columns, channels), x.dtype)
    missing = {"x": batch.missing_in_tokens}
    return batch.run(op, arrays, missing, silu=activation == "silu", implementation=implementation)
