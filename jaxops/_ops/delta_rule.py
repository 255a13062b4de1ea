"""The gated delta rule, for prompts and for decoding."""

from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.backward import Backward
from jaxops._core.dispatch import Kernel
from jaxops._core.op import Op, public
from jaxops._ops import delta_rule_reference
from jaxops._ops import sequence_arguments as arguments
from jaxops._ops.sequence_arguments import SequenceKeywords
from jaxops._ops.sequences import reference

_OPERANDS = (
    "v: ... r t h p, q: ... r t g n, k: ... r t g n, g: ... r t h, beta: ... r t h, "
    f"state: ... slots h n p, own_state: ... h n p, {arguments.OPERANDS} -> r t h p"
)
_MAX_GPU_KEY = 256  # A warp holds some columns of the state in registers.


def _gpu_misfit(k: Array, **_: Any) -> str | None:
    if k.shape[-1] > _MAX_GPU_KEY:
        return f"the key size must be at most {_MAX_GPU_KEY} on a GPU, got {k.shape[-1]}"
    return None


def _gpu_kind(v: Array, num_accepted: Array | None, **_: Any) -> str:
    return "decoding" if v.shape[-3] == 1 or num_accepted is not None else "prompt"


def _backward_misfit(num_accepted: Array | None, **_: Any) -> str | None:
    return None if num_accepted is None else "it keeps no state for each draft token"


_op = Op(
    "gated_delta_rule",
    _OPERANDS,
    reference(_OPERANDS, delta_rule_reference.scan),
    split="h g?",
    kernels={"cuda": Kernel(misfit=_gpu_misfit, kind=_gpu_kind)},
    aliases=arguments.ALIASES,
    expanded=["q", "k", "v"],
    backward=Backward("v q k g beta state own_state", misfit=_backward_misfit),
)


@public
def gated_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    *,
    scale: float | None = None,
    normalize: bool = False,
    state: ArrayLike | None = None,
    num_accepted: Any = None,
    implementation: str | None = None,
    **sequences: Unpack[SequenceKeywords],
) -> tuple[Array, Array]:
    """Runs Gated DeltaNet's recurrence. For each value head, with a state S [K, V]:

        S = exp(g)·S
        S = S + outer(k, beta·(v - k·S))
        o = scale·q·S

    Args:
        q: [b, L, Hk, K]. Here and below, [T] replaces [b, L] with `cu_seqlens`, and without it
            one token may come as [b].
        k: Like `q`.
        v: [b, L, Hv, V]. Each run of Hv/Hk neighbouring heads shares a head of `q` and `k`.
        g: [b, L, Hv], the logarithm of the decay.
        beta: [b, L, Hv].
        scale: A Python number; 1/√K by default.
        normalize: Whether `q` and `k` are first divided by `sqrt(Σx² + 1e-6)`.
        state: [slots, Hv, K, V]. None starts from zeros, with a float32 row per sequence.
        num_accepted: [b], to take back drafts, as `selective_state_update` describes it.
        implementation: "xla", "native", or None for the fastest.
        **sequences: `lengths`, `cu_seqlens`, `slots`, `dst_slots` and `has_initial_state`, as
            `mamba_chunk_scan` describes them.

    Returns:
        o, shaped and typed like `v`, and the new state. Rows not written keep their bits.
    """
    required = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    arrays = {name: checks.floats(_op.name, name, x) for name, x in required.items()}
    arrays |= checks.given_floats(_op.name, state=state)
    q, k, v = arrays["q"], arrays["k"], arrays["v"]
    axes = arguments.token_axes(sequences, one_token=q.ndim == 3)
    shapes = (
        f"q: {axes} Hk K, k: {axes} Hk K, v: {axes} Hv V, g: {axes} Hv, beta: {axes} Hv, "
        "state: slots Hv K V"
    )
    arguments.check_shapes(_op.name, shapes, arrays)
    (key_heads, key_size), (heads, value_size) = k.shape[-2:], v.shape[-2:]
    if key_heads == 0 or heads % key_heads:
        raise ValueError(
            f"{_op.name}: the heads of q and k must divide the {heads} of v, got {key_heads}"
        )
    if key_size == 0:
        raise ValueError(f"{_op.name}: q and k must have at least one channel, got {list(k.shape)}")
    batch = arguments.read_batch(
        _op.name, v, axes, arrays.get("state"), sequences, num_accepted, slot_per_token=True
    )
    if state is None:
        shape = batch.count, heads, key_size, value_size
        arrays["state"] = jnp.zeros(shape, checks.sum_dtype(q, k, v))
    return batch.run(
        _op,
        arrays,
        dict.fromkeys(required, batch.missing_in_tokens),
        scale=key_size**-0.5 if scale is None else checks.static_float(_op.name, "scale", scale),
        normalize=bool(normalize),
        implementation=implementation,
    )
