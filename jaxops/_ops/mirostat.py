"""Mirostat, which steers the surprise of the drawn tokens towards a target."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.export import is_symbolic
from jaxops._core.op import Op, public
from jaxops._ops import logits as common
from jaxops._ops.logits import below_maximum, cleaned, leading, total

_FITTED_TOKENS = 100
_LN2 = math.log(2)


def _zipf_count(scaled: Array, mu: Array) -> Array:
    """Version 1: the k for which a Zipf law, fitted to the best tokens, has surprise `mu`."""
    vocabulary = scaled.shape[-1]
    best = lax.top_k(scaled, jax.core.min_dim(_FITTED_TOKENS, vocabulary))[0]
    real = best[..., 1:] > -jnp.inf
    steps = jnp.float32(np.log1p(1 / np.arange(1, _FITTED_TOKENS)))[: real.shape[-1]]
    drops = jnp.where(real, best[..., :-1] - best[..., 1:], 0)
    exponent = total(drops * steps) / total(jnp.where(real, steps * steps, 0))
    excess = jnp.where(exponent == 1, 1e-9, exponent - 1)
    log_size = jnp.log(vocabulary) if is_symbolic(vocabulary) else math.log(vocabulary)
    ratio = excess / -jnp.expm1(-excess * log_size)
    count = jnp.floor(jnp.exp((jnp.log(ratio) + mu * _LN2) / exponent))
    return jnp.where(count > 1, jnp.minimum(count, vocabulary), 1)


def _reference(
    logits: Array, uniform: Array, mu: Array, tau: Array, eta: Array, version: int
) -> tuple[Array, Array]:
    z = cleaned(lax.stop_gradient(logits))
    scaled, limit = below_maximum(z), lax.stop_gradient(mu)[..., None]
    if version == 1:
        kept = leading(z, jnp.ones_like(z), _zipf_count(scaled, limit))
    else:
        best = jnp.arange(z.shape[-1]) == jnp.argmax(z, axis=-1, keepdims=True)
        kept = best | (scaled >= jnp.log(total(jnp.exp(scaled))) - limit * _LN2)
    weights = jnp.where(kept, jnp.exp(scaled), 0)
    token = common.draw(weights, uniform)
    drawn = jnp.take_along_axis(scaled, token[..., None], -1)
    surprise = jnp.where(drawn > -jnp.inf, jnp.log(total(weights)) - drawn, 0)[..., 0] / _LN2
    return token, mu - eta * (surprise - tau)


_op = Op("mirostat", "logits: ... V, uniform: ..., mu: ...?, tau: ...?, eta: ...?", _reference)


@public
def mirostat(
    key: Array,
    logits: ArrayLike,
    mu: ArrayLike,
    *,
    tau: ArrayLike = 5.0,
    eta: ArrayLike = 0.1,
    version: int = 2,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """Draws an int32 token for each row, and returns it with the row's next float32 `mu`.

    Tokens more surprising than `mu` allows are dropped, though never the best. Then `mu` moves by
    `eta * (tau - surprise)`, with the drawn token's surprise in bits among the survivors.
    Each number may be one per row, and may be traced.

    Args:
        key: One random key, or one per row.
        logits: [..., V], already divided by the temperature. NaN counts as -inf.
        mu: The state, which starts at `2 * tau`.
        tau: The surprise to aim for, in bits.
        eta: The learning rate.
        version: 2 keeps the tokens whose surprise is at most `mu`. 1 keeps the top k, with k from
            a Zipf law fitted to the best 100.
        implementation: "xla", "native", or None for the fastest.
    """
    op = "mirostat"
    logits = common.checked(op, "logits", logits)
    version = checks.static_int(op, "version", version)
    if version not in (1, 2):
        raise ValueError(f"{op}: version must be 1 or 2, got {version}")
    return _op(
        logits=logits,
        uniform=common.uniforms(op, key, logits.shape[:-1]),
        mu=common.setting(op, "mu", mu),
        tau=common.setting(op, "tau", tau),
        eta=common.setting(op, "eta", eta),
        version=version,
        implementation=implementation,
    )
