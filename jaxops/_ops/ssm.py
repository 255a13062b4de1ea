"""Mamba's selective state-space model, for prompts and for decoding."""

from collections.abc import Callable
from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.backward import Backward
from jaxops._core.dispatch import Kernel, one_kind
from jaxops._core.op import Op, public
from jaxops._ops import sequence_arguments as arguments
from jaxops._ops import ssm_reference
from jaxops._ops.sequence_arguments import Axes, SequenceKeywords
from jaxops._ops.sequences import reference

_OPERANDS = (
    "x: ... r t h p, dt: ... r t h p?, B: ... r t g n, C: ... r t g n, z: ... r t h p, "
    "state: ... slots h p n, own_state: ... h p n, A: h p? n?, D: h p?, dt_bias: h p?, "
    f"{arguments.OPERANDS} -> r t h p"
)
_reference = reference(_OPERANDS, ssm_reference.scan)
_MAX_GPU_STATE = 256  # A warp holds a row of the state in registers.


def _gpu_misfit(B: Array, **_: Any) -> str | None:
    if B.shape[-1] > _MAX_GPU_STATE:
        return f"the state size must be at most {_MAX_GPU_STATE} on a GPU, got {B.shape[-1]}"
    return None


def _scan_kind(x: Array, B: Array, C: Array, **_: Any) -> str:
    """Whether the GPU's kernel can use tensor cores."""
    sizes_fit = x.shape[-1] % 8 == B.shape[-1] % 8 == 0 and B.shape[-1] <= 128
    return "in chunks" if sizes_fit and x.dtype == B.dtype == C.dtype else "token by token"


def _declare(name: str, kind: Callable[..., str], backward: Backward | None = None) -> Op:
    return Op(
        name,
        _OPERANDS,
        _reference,
        split="h g?",
        kernels={"cuda": Kernel(misfit=_gpu_misfit, kind=kind)},
        aliases=arguments.ALIASES,
        expanded=["x", "z"],
        backward=backward,
    )


_prefill = _declare(
    "mamba_chunk_scan", _scan_kind, Backward("x dt B C z state own_state A D dt_bias")
)
_update = _declare("selective_state_update", one_kind)


@public
def mamba_chunk_scan(
    x: ArrayLike,
    dt: ArrayLike,
    A: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    *,
    D: ArrayLike | None = None,
    z: ArrayLike | None = None,
    dt_bias: ArrayLike | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    chunk_size: int | None = None,
    state: ArrayLike | None = None,
    implementation: str | None = None,
    **sequences: Unpack[SequenceKeywords],
) -> tuple[Array, Array]:
    """Runs Mamba-2's recurrence over whole sequences. For each head, with a state S [P, N]:

        Δ = clip(softplus(dt + dt_bias))
        S = exp(Δ·A)·S + Δ·outer(x, B)
        y = (S·C + D·x)·silu(z)

    Args:
        x: [b, L, H, P]. With `cu_seqlens`, [T] replaces [b, L] here and below.
        dt: [b, L, H].
        A: [H], the rate itself: `-exp(A_log)`.
        B: [b, L, G, N]. Each run of H/G neighbouring heads shares a group.
        C: Like `B`.
        D: [H] or [H, P].
        z: Like `x`.
        dt_bias: [H].
        dt_softplus: Whether the softplus applies.
        dt_limit: Python numbers (low, high) to clip to; None clips nothing.
        chunk_size: The most tokens that plain JAX takes at a time. It affects only speed and
            rounding, and kernels choose their own.
        state: [slots, H, P, N]. None starts from zeros, with a float32 row per sequence.
        implementation: "xla", "native", or None for the fastest.
        **sequences: Any of these, which may be traced.
            `lengths` [b]: the real tokens of each sequence. The rest give zeros.
            `cu_seqlens` [b+1]: sequence i owns tokens `cu[i]:cu[i+1]`. Others give zeros.
            `slots` [b]: the row of `state` that each sequence reads, by default i. A slot
            outside the pool marks padding, which gives zeros and writes nothing.
            `dst_slots` [b]: the row that it writes, by default `slots`; none if outside the pool.
            No sequence may write a row that another reads or writes. An empty one writes nothing.
            `has_initial_state` [b]: False starts from zeros, whatever the row holds.

    Returns:
        y, shaped and typed like `x`, and the new state. Rows not written keep their bits.
    """
    if chunk_size is not None:
        chunk_size = checks.static_int(_prefill.name, "chunk_size", chunk_size)
        if chunk_size < 1:
            raise ValueError(f"{_prefill.name}: chunk_size must be at least 1, got {chunk_size}")
    return _call(
        _prefill,
        {"x": x, "dt": dt, "A": A, "B": B, "C": C},
        {"D": D, "z": z, "dt_bias": dt_bias, "state": state},
        sequences,
        None,
        **_step_size(_prefill.name, dt_softplus, dt_limit),
        chunk_size=chunk_size,
        implementation=implementation,
    )


@public
def selective_state_update(
    state: ArrayLike | None,
    x: ArrayLike,
    dt: ArrayLike,
    A: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    *,
    D: ArrayLike | None = None,
    z: ArrayLike | None = None,
    dt_bias: ArrayLike | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] | None = None,
    num_accepted: Any = None,
    implementation: str | None = None,
    **sequences: Unpack[SequenceKeywords],
) -> tuple[Array, Array]:
    """The recurrence of `mamba_chunk_scan`, a token at a time, for decoding.

    The arguments and results are the same, and more forms are accepted: one token may come
    without the L axis, and Mamba-1's per-channel `A` [H, P, N], `dt` [..., H, P] and
    `dt_bias` [H, P] may each replace the per-head one.

    Args:
        num_accepted: [b], how many tokens of the previous call stood; 1 after a prefill. With it,
            `slots` and `dst_slots` are [b, K+1] for calls of up to K+1 tokens. Sequence i starts
            from `slots[i, num_accepted[i] - 1]`, and its state after token t goes to
            `dst_slots[i, t]`.
    """
    return _call(
        _update,
        {"x": x, "dt": dt, "A": A, "B": B, "C": C},
        {"D": D, "z": z, "dt_bias": dt_bias, "state": state},
        sequences,
        num_accepted,
        **_step_size(_update.name, dt_softplus, dt_limit),
        implementation=implementation,
    )


def _step_size(op: str, softplus: bool, limit: Any) -> dict[str, Any]:
    low = high = None
    if limit is not None:
        if not isinstance(limit, tuple | list) or len(limit) != 2:
            raise TypeError(f"{op}: dt_limit must be None or (low, high), got {limit!r}")
        low, high = (checks.static_float(op, "dt_limit", bound) for bound in limit)
        if not low <= high:
            raise ValueError(f"{op}: dt_limit must have low <= high, got {limit!r}")
    return {"dt_softplus": bool(softplus), "dt_min": low, "dt_max": high}


def _per_head(op: Op, arrays: dict[str, Array]) -> dict[str, Axes]:
    """The arguments that have one value per head, and the channel axes that each lacks."""
    ranks = {"dt": arrays["x"].ndim, "A": 3, "D": 2, "dt_bias": 2}
    return {
        name: (-2, -1) if name == "A" else (-1,)
        for name, rank in ranks.items()
        if name in arrays and (arrays[name].ndim != rank or (op is _prefill and name != "D"))
    }


def _call(
    op: Op,
    required: dict[str, Any],
    optional: dict[str, Any],
    keywords: SequenceKeywords,
    num_accepted: Any,
    **settings: Any,
) -> tuple[Array, Array]:
    arrays = {name: checks.floats(op.name, name, value) for name, value in required.items()}
    arrays |= checks.given_floats(op.name, **optional)
    x, state = arrays["x"], arrays.get("state")
    axes = arguments.token_axes(keywords, one_token=op is _update and x.ndim == 3)
    per_head = _per_head(op, arrays)
    P = {name: "" if name in per_head else "P" for name in ("dt", "D", "dt_bias")}
    shapes = (
        f"x: {axes} H P, dt: {axes} H {P['dt']}, B: {axes} G N, C: {axes} G N, z: {axes} H P, "
        f"A: {'H' if 'A' in per_head else 'H P N'}, D: H {P['D']}, dt_bias: H {P['dt_bias']}, "
        "state: slots H P N"
    )
    arguments.check_shapes(op.name, shapes, arrays)
    (heads, head_size), (groups, state_size) = x.shape[-2:], arrays["B"].shape[-2:]
    if groups == 0 or heads % groups:
        raise ValueError(f"{op.name}: the groups of B must divide the {heads} heads, got {groups}")
    batch = arguments.read_batch(
        op.name, x, axes, state, keywords, num_accepted, slot_per_token=True
    )
    if state is None:
        shape = batch.count, heads, head_size, state_size
        arrays["state"] = jnp.zeros(shape, checks.sum_dtype(x))
    missing = dict.fromkeys(("x", "dt", "B", "C", "z"), batch.missing_in_tokens)
    missing |= {name: missing.get(name, ()) + axes for name, axes in per_head.items()}
    return batch.run(op, arrays, missing, **settings)
