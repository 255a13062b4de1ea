"""Classifier-free guidance."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core import checks, native
from jaxops._core.op import Op, public
from jaxops._ops import logits as common
from jaxops._ops.logits import log_softmax


def _reference(logits: Array, guidance_logits: Array, scale: Array) -> Array:
    c, u = log_softmax(logits), log_softmax(guidance_logits)
    scale = jnp.nan_to_num(scale, nan=1)[..., None]
    both = (c > -jnp.inf) & (u > -jnp.inf)
    gap = jnp.where(both, c - u, 0)
    # Starting from the nearer end keeps scales 0 and 1 exact, however far away the other end is.
    guided = jnp.where(scale < 0.5, u + scale * gap, c + (scale - 1) * gap)
    return jnp.where(both, guided, c)


def _scratch(logits: Array, **_: object) -> int:
    sizes = {"rows": checks.count_rows(logits), "vocabulary": logits.shape[-1]}
    return native.scratch_bytes("cuda", "apply_guidance", **sizes)


_op = Op(
    "apply_guidance",
    "logits: ... V, guidance_logits: ...? V, scale: ...?",
    _reference,
    kernels=common.on_gpu(_scratch),
)


@public
def apply_guidance(
    logits: ArrayLike,
    guidance_logits: ArrayLike,
    scale: ArrayLike,
    *,
    implementation: str | None = None,
) -> Array:
    """Steers `logits` away from those of a negative prompt: float32 `u + scale * (c - u)`.

    `c` and `u` are the log-softmaxes of `logits` and `guidance_logits`. Where either is -inf the
    result is `c`, so a banned token stays banned. A NaN logit counts as -inf, and none comes out.

    Args:
        logits: [..., V].
        guidance_logits: [..., V], or fewer rows that broadcast.
        scale: 1 is no guidance, and 0 is the negative prompt alone. It may be one per row.
        implementation: "xla", "native", or None for the fastest.
    """
    op = "apply_guidance"
    return _op(
        logits=common.checked(op, "logits", logits),
        guidance_logits=common.checked(op, "guidance_logits", guidance_logits),
        scale=common.setting(op, "scale", scale),
        implementation=implementation,
    )
