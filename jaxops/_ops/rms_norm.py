"""Root-mean-square normalisation."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.op import Op, public


def _reference(
    x: Array, weight: Array | None, gate: Array | None, eps: float, groups: int
) -> Array:
    h = x.astype(checks.sum_dtype(x))
    if gate is not None:
        h *= jax.nn.silu(gate.astype(h.dtype))
    h = h.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    h *= lax.rsqrt(jnp.mean(h * h, axis=-1, keepdims=True) + eps)
    h = h.reshape(x.shape)
    return (h if weight is None else h * weight.astype(h.dtype)).astype(x.dtype)


_op = Op("rms_norm", "x: ... d, weight: d, gate: ... d", _reference)


@public
def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    gate: ArrayLike | None = None,
    groups: int = 1,
    implementation: str | None = None,
) -> Array:
    """Scales each row of `x` to unit root mean square, then by `weight` if there is one.

    Computes in float32 and rounds once, to the dtype of `x`.

    Args:
        x: [..., d].
        weight: [d], of any float dtype.
        eps: Added to the mean square.
        gate: [..., d]. If given, `x * silu(gate)` is what is normalised.
        groups: Normalises this many equal runs of each row separately.
        implementation: "xla", "native", or None for the fastest.
    """
    x = checks.floats("rms_norm", "x", x)
    groups = checks.static_int("rms_norm", "groups", groups)
    if groups < 1 or (x.ndim and x.shape[-1] % groups):
        raise ValueError(
            f"rms_norm: groups must divide the last axis of x {list(x.shape)}, got {groups}"
        )
    return _op(
        x=x,
        weight=None if weight is None else checks.floats("rms_norm", "weight", weight),
        gate=None if gate is None else checks.floats("rms_norm", "gate", gate),
        eps=checks.static_float("rms_norm", "eps", eps),
        groups=groups,
        implementation=implementation,
    )
