"""The rejection sampling that lets a draft's tokens stand for the target's."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks, native
from jaxops._core.op import Op, public
from jaxops._ops import logits as common
from jaxops._ops.logits import below_maximum, cleaned, total


def _softmax(logits: Array) -> Array:
    weights = jnp.exp(below_maximum(cleaned(lax.stop_gradient(logits))))
    return weights / jnp.maximum(total(weights), 1)


def _reference(
    target_logits: Array, uniform: Array, draft_tokens: Array, draft_logits: Array | None
) -> tuple[Array, Array]:
    places, vocabulary = target_logits.shape[-2:]
    # The last place is one at which every draft has ended.
    last = [(0, 0)] * (draft_tokens.ndim - 1) + [(0, 1)]
    drafts = jnp.pad(draft_tokens, last, constant_values=-1)
    drafted = (drafts >= 0) & (drafts < vocabulary)
    p = _softmax(target_logits)
    if draft_logits is None:
        q = (jnp.arange(vocabulary) == drafts[..., None]).astype(jnp.float32)
    else:
        q = jnp.pad(_softmax(draft_logits), [*last, (0, 0)])

    def of_drafts(x: Array) -> Array:
        return jnp.take_along_axis(x, drafts[..., None], -1, mode="clip")[..., 0]

    accepted = drafted & (uniform * of_drafts(q) < of_drafts(p))
    stop = lax.argmin(accepted.astype(jnp.int8), accepted.ndim - 1, jnp.int32)[..., None]

    def at_stop(x: Array) -> Array:
        return jnp.take_along_axis(x, stop[..., None], -2)[..., 0, :]

    residual = jnp.maximum(at_stop(p) - at_stop(q), 0)
    weights = jnp.where(at_stop(drafted[..., None]) & (total(residual) > 0), residual, at_stop(p))
    drawn = common.draw(weights, uniform[..., -1])[..., None]
    place = jnp.arange(places)
    return jnp.where(place < stop, drafts, jnp.where(place == stop, drawn, -1)), stop[..., 0] + 1


def _scratch(target_logits: Array, **_: object) -> int:
    places, vocabulary = target_logits.shape[-2:]
    sizes = {"rows": checks.count_rows(target_logits, 2), "vocabulary": vocabulary}
    return native.scratch_bytes("cuda", "speculative_verify", drafts=places - 1, **sizes)


_op = Op(
    "speculative_verify",
    "target_logits: ... K+1 V, uniform: ... K+1, draft_tokens: ... K, draft_logits: ... K V",
    _reference,
    kernels=common.on_gpu(_scratch, "target_logits", core_rank=2),
)


@public
def speculative_verify(
    key: Array,
    draft_tokens: ArrayLike,
    draft_logits: ArrayLike | None,
    target_logits: ArrayLike,
    *,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """Accepts a prefix of each row's draft and adds one token, exactly as the target would draw.

    A token is accepted with probability min(1, p / q). The first that is not is replaced by a draw
    from max(p - q, 0). After a wholly accepted draft, one more token is drawn from p.

    Args:
        key: One random key, or one per row.
        draft_tokens: [..., K]. An id outside the vocabulary, such as -1, ends its row's draft.
        draft_logits: [..., K, V], the filtered logits that the draft was drawn from, or None for a
            deterministic draft.
        target_logits: [..., K + 1, V], the target's filtered logits. NaN counts as -inf.
        implementation: "xla", "native", or None for the fastest.

    Returns:
        int32 tokens [..., K + 1], padded with -1, and how many are real [...], from 1 to K + 1.
    """
    op = "speculative_verify"
    tokens = checks.integers(op, "draft_tokens", draft_tokens)
    target = common.checked(op, "target_logits", target_logits)
    if tokens.ndim == 0:
        raise ValueError(f"{op}: draft_tokens must have shape [..., K], got []")
    rows, places = tokens.shape[:-1], tokens.shape[-1] + 1
    checks.shape(op, "target_logits", target.shape, *rows, places, "V")
    return _op(
        target_logits=target,
        uniform=common.uniforms(op, key, rows, places),
        draft_tokens=tokens,
        **checks.given_floats(op, draft_logits=draft_logits),
        implementation=implementation,
    )
