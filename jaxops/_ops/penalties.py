"""Repetition, frequency and presence penalties."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.op import Op, public
from jaxops._ops import logits as common


def _reference(
    logits: Array, history: Array, repetition: Array, frequency: Array, presence: Array
) -> Array:
    def count(tokens: Array) -> Array:
        # Integers: a GPU would copy float zeros from those that `z` has below.
        zeros = jnp.zeros_like(tokens, jnp.int32, shape=logits.shape[-1])
        return zeros.at[tokens].add(1, mode="drop", wrap_negative_indices=False)

    counts = jnp.vectorize(count, signature="(n)->(v)")(history).astype(jnp.float32)
    repetition = jnp.where(repetition > 0, repetition, 1)[..., None]
    seen = (counts > 0) & jnp.isfinite(logits)
    z = jnp.where(seen, logits, 0)
    z = jnp.where(z > 0, common.divided(z, repetition), z * repetition)
    return jnp.where(seen, z - (counts * frequency[..., None] + presence[..., None]), logits)


_op = Op(
    "apply_penalties",
    "logits: ... V, history: ...? n, repetition: ...?, frequency: ...?, presence: ...?",
    _reference,
    aliases={"logits": 0},
)


@public
def apply_penalties(
    logits: ArrayLike,
    history: ArrayLike,
    *,
    repetition: ArrayLike = 1.0,
    frequency: ArrayLike = 0.0,
    presence: ArrayLike = 0.0,
    implementation: str | None = None,
) -> Array:
    """Returns float32 `logits` in which the tokens of `history` are less likely.

    The penalties apply in the order below, and leave logits that are not finite alone. Each may
    be one per row, and may be traced.

    Args:
        logits: [..., V].
        history: [..., n] token ids. One outside the vocabulary, such as -1, is no token.
        repetition: Divides a seen token's logit if that is positive, and else multiplies it,
            once however often it was seen. Off at 1, and at 0 or less.
        frequency: Is subtracted for each time that a token was seen.
        presence: Is subtracted once from every token that was seen.
        implementation: "xla", "native", or None for the fastest.
    """
    op = "apply_penalties"
    return _op(
        logits=common.checked(op, "logits", logits).astype(jnp.float32),
        history=checks.integers(op, "history", history),
        repetition=common.setting(op, "repetition", repetition),
        frequency=common.setting(op, "frequency", frequency),
        presence=common.setting(op, "presence", presence),
        implementation=implementation,
    )
