"""`attention` under the conventions of Flax, which is not imported."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._core import checks
from jaxops._core.op import public
from jaxops._ops.attention import attention

_OP = "flax_attention"


# Linen passes only the settings that the signature names, so `**settings` would miss dropout.
@public
def flax_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    is_causal: bool = False,
    dtype: DTypeLike | None = None,
    promote_dtype: Callable[..., Any] | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dropout_rng: Any = None,
    broadcast_dropout: bool = True,
    precision: Any = None,
    force_fp32_for_softmax: bool = False,
    module: Any = None,
    einsum_dot_general: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    implementation: str | None = None,
) -> Array:
    """An `attention_fn` for the `MultiHeadAttention` of Flax's NNX and Linen.

    It follows Flax where `attention` does not: with `is_causal` query i sees keys 0 to i, and a
    query whose keys are all masked gives the mean of the values. Scores and sums are float32 at
    least, whatever `precision` and `force_fp32_for_softmax` say. Active dropout, a `module` to
    sow weights into, and custom einsums raise.

    Args:
        query: [..., T, N, D], with any number of batch axes.
        key: [..., S, K, D]; K divides N.
        value: [..., S, K, Dv].
        bias: Added to the scores. Broadcasts to [..., N, T, S].
        mask: Of any dtype; zero hides a key. Broadcasts likewise.
        dtype: What the three are cast to, and the result's; by default their common one.
    """
    unsupported = {
        "dropout_rate above 0, unless deterministic": dropout_rate > 0 and not deterministic,
        "sow_weights (module)": module is not None,
        "einsum_dot_general": einsum_dot_general is not None,
        "qk_attn_weights_einsum": qk_attn_weights_einsum is not None,
        "attn_weights_value_einsum": attn_weights_value_einsum is not None,
    }
    if refused := [name for name, is_set in unsupported.items() if is_set]:
        raise ValueError(
            f"{_OP}: the attention weights are never formed, so it cannot take {refused[0]}; "
            "use Flax's own attention_fn for that"
        )
    named = {"query": query, "key": key, "value": value}
    arrays = tuple(checks.array(_OP, name, x) for name, x in named.items())
    q, k, v = (promote_dtype or _promoted)(arrays, dtype=dtype)
    batch = q.shape[:-3]
    if any(x.ndim < 3 or x.shape[:-3] != batch for x in (q, k, v)):
        raise ValueError(
            f"{_OP}: query, key and value must be [..., tokens, heads, size] with the same batch "
            f"axes, got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    q, k, v = (x.reshape(math.prod(batch), *x.shape[-3:]) for x in (q, k, v))
    if bias is not None:
        bias = _in_rows("bias", bias, batch)
        bias = bias if bias.dtype in checks.FLOATS else bias.astype(q.dtype)
    visible = None if mask is None else _in_rows("mask", mask, batch).astype(bool)
    out = attention(
        *(q, k, v, bias, visible),
        is_causal=is_causal,
        key_value_seq_lengths=_key_lengths(q, k, visible, is_causal),
        return_residual=visible is not None,
        implementation=implementation,
    )
    if visible is not None:
        out = _averaging_where_blind(out[0], out[1], v)
    return out.reshape(*batch, *out.shape[1:])


def _promoted(arrays: tuple[Array, ...], dtype: DTypeLike | None) -> tuple[Array, ...]:
    if dtype is None:
        dtype = jnp.result_type(*arrays)
        dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.float32
    return tuple(x.astype(checks.float_dtype(_OP, "dtype", dtype)) for x in arrays)


def _in_rows(name: str, per_score: ArrayLike, batch: tuple[int, ...]) -> Array:
    """A bias or mask with one batch axis, which is 1 if all rows share it."""
    x = checks.array(_OP, name, per_score)
    padded = lax.expand_dims(x, range(len(batch) + 3 - x.ndim))
    own, core = padded.shape[:-3], padded.shape[-3:]
    if len(own) > len(batch) or any(n not in (1, b) for n, b in zip(own, batch, strict=True)):
        expected = ", ".join(map(str, [*batch, "N", "T", "S"]))
        raise ValueError(f"{_OP}: {name} must broadcast to [{expected}], got {list(x.shape)}")
    if math.prod(own) == 1:
        return padded.reshape(1, *core)
    return jnp.broadcast_to(padded, batch + core).reshape(math.prod(batch), *core)


def _key_lengths(query: Array, key: Array, mask: Array | None, is_causal: bool) -> Array | None:
    (rows, queries), keys = query.shape[:2], key.shape[1]
    if is_causal and queries != keys:  # No query sees later keys, and without them i sits at i.
        return jnp.full(rows, queries, jnp.int32)
    if queries == 1 and mask is not None and mask.shape[-1] == keys:
        # Decoding masks the unused end of its cache, which then costs no time.
        ends = jnp.where(mask, jnp.arange(1, keys + 1, dtype=jnp.int32), 0)
        return ends.max(axis=(1, 2, 3), initial=0)
    return None


def _averaging_where_blind(out: Array, residual: Array, value: Array) -> Array:
    blind = residual == -jnp.inf

    def averaged() -> Array:
        rows, _, kv_heads, size = value.shape
        mean = value.mean(axis=1)[:, :, None]
        each = jnp.broadcast_to(mean, (rows, kv_heads, out.shape[2] // kv_heads, size))
        return jnp.where(blind[..., None], each.reshape(rows, *out.shape[2:])[:, None], out)

    return lax.cond(blind.any(), averaged, lambda: out)
