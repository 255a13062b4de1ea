"""Temperature, the top-k, typical, top-p and min-p filters, and the draw."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.op import Op, public
from jaxops._ops import logits as common
from jaxops._ops.logits import FLOAT32, below_maximum, cleaned, leading, total


def _scaled(logits: Array, temperature: Array) -> Array:
    """The logarithms of weights whose largest is 1."""
    return below_maximum(logits) * jnp.clip(1 / temperature, FLOAT32.tiny, FLOAT32.max)


def _filtered(on: Array, kept: Callable[[Array], Array], logits: Array) -> Array:
    def apply(logits: Array) -> Array:
        return jnp.where(~on | kept(logits), logits, -jnp.inf)

    return lax.cond(on.any(), apply, lambda logits: logits, logits)


def _survivors(
    logits: Array,
    temperature: Array,
    top_k: Array,
    typical_p: Array,
    top_p: Array,
    min_p: Array,
    temperature_last: bool,
) -> tuple[Array, Array]:
    """The unscaled logits with dropped tokens at -inf, and the temperature to divide them by."""
    greedy = ~(temperature[..., None] > 0)
    temperature = jnp.where(greedy, 1, jnp.minimum(temperature[..., None], FLOAT32.max))
    heat = jnp.ones_like(temperature) if temperature_last else lax.stop_gradient(temperature)
    count = jnp.where(greedy, 1, top_k[..., None])
    typical_p, top_p, min_p = (lax.stop_gradient(p[..., None]) for p in (typical_p, top_p, min_p))

    def by_count(z: Array) -> Array:
        return leading(z, jnp.ones_like(z), count.astype(jnp.float32))

    def by_typicality(z: Array) -> Array:
        scaled = _scaled(z, heat)
        weights = jnp.exp(scaled)
        # A token's surprise less the entropy is the mean scaled logit less its own.
        mean = total(jnp.where(weights > 0, weights * scaled, 0)) / jnp.maximum(total(weights), 1)
        return leading(-jnp.abs(scaled - mean), weights, typical_p * total(weights))

    def by_mass(z: Array) -> Array:
        weights = jnp.exp(_scaled(z, heat))
        return leading(z, weights, top_p * total(weights))

    def by_ratio(z: Array) -> Array:
        return _scaled(z, heat) >= jnp.log(jnp.minimum(min_p, 1))

    z = cleaned(lax.stop_gradient(logits))
    z = _filtered((count > 0) & (count < z.shape[-1]), by_count, z)
    z = _filtered(typical_p < 1, by_typicality, z)
    z = _filtered(top_p < 1, by_mass, z)
    return _filtered(min_p > 0, by_ratio, z), temperature


def _filter_reference(logits: Array, **filters: Any) -> Array:
    survivors, temperature = _survivors(logits, **filters)
    finite = jnp.isfinite(survivors)
    scaled = common.divided(jnp.where(finite, logits.astype(jnp.float32), 0), temperature)
    return jnp.where(finite, scaled, survivors)


def _sample_reference(logits: Array, uniform: Array, **filters: Any) -> Array:
    return common.draw(jnp.exp(_scaled(*_survivors(logits, **filters))), uniform)


_FILTERS = "temperature: ...?, top_k: ...?, typical_p: ...?, top_p: ...?, min_p: ...?"
_filter_op = Op(
    "filter_logits", f"logits: ... V, {_FILTERS}", _filter_reference, kernels=common.on_gpu()
)
_sample_op = Op(
    "sample",
    f"logits: ... V, uniform: ..., {_FILTERS}",
    _sample_reference,
    kernels=common.on_gpu(scratch=lambda logits, **_: 4 * logits.size),
)


def _filters(op: str, top_k: Any, temperature_last: bool, **numbers: Any) -> dict[str, Any]:
    return {name: common.setting(op, name, value) for name, value in numbers.items()} | {
        "top_k": checks.integers(op, "top_k", top_k),
        "temperature_last": bool(temperature_last),
    }


@public
def filter_logits(
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    typical_p: ArrayLike = 1.0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    temperature_last: bool = False,
    implementation: str | None = None,
) -> Array:
    """Returns float32 `logits / temperature`, with the tokens that the filters drop at -inf.

    The filters run in the order below, each on the renormalised survivors of the one before.
    Ties go to the lower index, and one token always survives, unless every logit is -inf.
    A NaN logit counts as -inf. Each number may be one per row, and may be traced.

    Args:
        logits: [..., V].
        temperature: 0 or less keeps only the first maximum, unscaled.
        top_k: Keeps exactly this many of the likeliest tokens. Off at 0 or less.
        typical_p: Keeps the fewest tokens whose probability reaches this, taking first those
            whose surprise is nearest the entropy. Off at 1 or more.
        top_p: Keeps the fewest of the likeliest tokens whose probability reaches this.
            Off at 1 or more.
        min_p: Keeps the tokens at least this many times as likely as the best. Off at 0 or less.
        temperature_last: Filters at temperature 1 and scales afterwards, as llama.cpp does.
        implementation: "xla", "native", or None for the fastest.
    """
    op = "filter_logits"
    numbers = {"temperature": temperature, "typical_p": typical_p, "top_p": top_p, "min_p": min_p}
    return _filter_op(
        logits=common.checked(op, "logits", logits),
        **_filters(op, top_k, temperature_last, **numbers),
        implementation=implementation,
    )


@public
def sample(
    key: Array,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = 0,
    typical_p: ArrayLike = 1.0,
    top_p: ArrayLike = 1.0,
    min_p: ArrayLike = 0.0,
    temperature_last: bool = False,
    implementation: str | None = None,
) -> Array:
    """Draws an int32 token for each row from the softmax of `filter_logits(logits, ...)`.

    A row whose logits are all -inf gives token 0.

    Args:
        key: One random key, or one per row: then a row's draw does not depend on its neighbours.
        logits: [..., V].
        temperature, top_k, typical_p, top_p, min_p, temperature_last: See `filter_logits`.
        implementation: "xla", "native", or None for the fastest.
    """
    logits = common.checked("sample", "logits", logits)
    numbers = {"temperature": temperature, "typical_p": typical_p, "top_p": top_p, "min_p": min_p}
    return _sample_op(
        logits=logits,
        uniform=common.uniforms("sample", key, logits.shape[:-1]),
        **_filters("sample", top_k, temperature_last, **numbers),
        implementation=implementation,
    )
