"""Scaled dot-product attention, on arrays or on a cache."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.backward import Backward
from jaxops._core.op import Op, public
from jaxops._ops import attention_cuda, attention_cudnn, attention_settings, kv_int8
from jaxops._ops.attention_reference import reference
from jaxops._ops.kv_cache import KVCache

# Keys come as `key` and `value`, or in a cache's layout. They may broadcast, so that `vmap` over
# queries alone copies no cache.
_op = Op(
    "attention",
    "query: ... t n d, key: ...? s k d, value: ...? s k e,"
    "cached_key: ...? k s d, cached_value: ...? k s e, key_scale: ...? k s, value_scale: ...? k s,"
    "bias: ...? n? t? s?, mask: ...? n? t? s?,"
    "query_seq_lengths: ...?, key_value_seq_lengths: ...?, overflowed: ...?, kv_indices: ... t j,"
    "query_segment_ids: ...? t, key_segment_ids: ...? s,"
    f"{attention_settings.OPERANDS}, traced_right: -> t n e, t n",
    reference,
    split="n k?",
    kernels={"cuda": attention_cuda.KERNEL},
    backward=Backward(
        "query key value cached_key cached_value bias alibi_slopes sinks traced_scale",
        reads=(0, 1),
        keeping=lambda residual, **_: {"residual": residual or attention_settings.KEPT},
    ),
)


@public
def attention(
    query: ArrayLike,
    key: ArrayLike | KVCache,
    value: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: attention_settings.Window | None = None,
    softcap: float | None = None,
    kv_indices: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    return_residual: bool = False,
    implementation: str | None = None,
) -> Any:
    """`softmax(scale * query @ key.T + bias) @ value` for each head, with no T x S matrix.

    The layout and the shared arguments are those of `jax.nn.dot_product_attention`, and the batch
    axis is optional. Unlike there, the queries are the *last* tokens of their row: query i sits
    at position `i + max(key length - query length, 0)`, which is what a cache needs. With T = S
    and no key lengths, it sits at i. A query with no key to attend to, or past its row's query
    length, gives zeros.

    Args:
        query: [B, T, N, D].
        key: [B, S, K, D], of any float dtype; each run of N / K query heads shares a KV head.
            Or a `KVCache`, which stands for key, value and their lengths; S is its capacity.
            A row of it that has overflowed gives NaN, and outside `jit` an error.
        value: [B, S, K, Dv], of any float dtype.
        bias: Added to the scores. Broadcasts to [B, N, T, S], and is read as it is.
        mask: Booleans, True to attend. Broadcasts likewise.
        scale: Multiplies the dot products; `D ** -0.5` by default. It may be traced.
        is_causal: Hides the keys after the query's position.
        query_seq_lengths: [B]. The real queries of each right-padded row.
        key_value_seq_lengths: [B]. The real keys. What follows them never matters, even NaN, and
            takes no time.
        local_window_size: How many keys before and after its position a query sees, as
            `(left, right)` or one number for both. Each may be traced, and then a negative one
            means no limit.
        softcap: Maps each scaled score s to `softcap * tanh(s / softcap)`, before the bias.
        kv_indices: [B, T, k]. The only keys that each query considers, in any order, at a cost
            that follows k. An index outside the row's keys, such as -1, is skipped; a repeated
            one counts twice. Every other restriction still applies.
        segment_ids: [B, T] where T = S, or a tuple of [B, T] and [B, S]. A query sees only the
            keys with its id, and the others take no time. Ids have 32 bits, and any order.
        alibi_slopes: [N]. Adds `-slope * abs(query position - key position)`, like a bias.
        sinks: [N]. One more score in each softmax, which is not scaled and has no value.
        return_residual: Also returns the log-sum-exp of the scores and the sink, float32
            [B, T, N]. It is -inf where there is neither, and past the query length.
        implementation: "xla", "native", "cudnn", or None for the fastest. "cudnn" raises for a
            call on which it would behave differently.

    Returns:
        [B, T, N, Dv] in the dtype of `query`, or a pair of that and the residual.
    """
    query = checks.floats("attention", "query", query)
    if query.ndim not in (3, 4):
        raise ValueError(
            f"attention: query must have shape [B, T, N, D] or [T, N, D], got {list(query.shape)}"
        )
    query_lengths = _lengths("query_seq_lengths", query_seq_lengths, query)
    key_lengths = query_lengths  # One array for both tells cuDNN that the rows line up.
    if key_value_seq_lengths is not query_seq_lengths:
        key_lengths = _lengths("key_value_seq_lengths", key_value_seq_lengths, query)
    if bias is not None:
        bias = _per_score(checks.floats("attention", "bias", bias), query)
    if mask is not None:
        mask = _per_score(_booleans(mask), query)
    if kv_indices is not None:
        kv_indices = checks.integers("attention", "kv_indices", kv_indices)
    left, right = attention_settings.of_window("attention", local_window_size)
    arguments: dict[str, Any] = {
        "query": query,
        **_keys_and_values(query, key, value, key_lengths),
        "bias": bias,
        "mask": mask,
        "query_seq_lengths": query_lengths,
        "kv_indices": kv_indices,
        **attention_settings.of_scores("attention", query, scale, softcap, alibi_slopes, sinks),
        **left,
        **({"right": 0, "traced_right": None} if is_causal else right),
        "residual": bool(return_residual),
    }
    keys = key.capacity if isinstance(key, KVCache) else arguments["key"].shape[-3]
    arguments |= _segments(segment_ids, query, keys)
    if implementation == "cudnn":
        attention_cudnn.check(**arguments)
    attend = functools.partial(_op, **arguments, implementation=implementation)
    if not isinstance(key, KVCache):
        return attend()
    if key._key_channels is None:
        results = attend()
    else:
        results = kv_int8.attended(attend, kv_int8.within(query, key._key_channels), implementation)
    key._check_whole("attention", results[0] if return_residual else results)
    return results


def _keys_and_values(
    query: Array, key: ArrayLike | KVCache, value: ArrayLike | None, lengths: Array | None
) -> dict[str, Array | None]:
    if isinstance(key, KVCache):
        if value is not None or lengths is not None:
            raise ValueError("attention: a KVCache brings its own value and key_value_seq_lengths")
        heads, capacity, width = key._key.shape[-3:]
        _check_keys("the cache's keys", (*key._key.shape[:-3], capacity, heads, width), query)
        state = {"key_value_seq_lengths": key.lengths, "overflowed": key.overflowed}
        return key._operands() | state
    if value is None:
        raise TypeError("attention: value is needed unless key is a KVCache")
    key, value = checks.floats("attention", "key", key), checks.floats("attention", "value", value)
    _check_keys("key", key.shape, query)
    checks.shape("attention", "value", value.shape, *key.shape[:-1], "Dv")
    return {"key": key, "value": value, "key_value_seq_lengths": lengths}


def _check_keys(name: str, shape: tuple[int, ...], query: Array) -> None:
    *batch, _, heads, width = query.shape
    checks.shape("attention", name, shape, *batch, "S", "K", width)
    if shape[-2] == 0 or heads % shape[-2]:
        raise ValueError(
            f"attention: the heads of {name} must divide the query's {heads}, got {shape[-2]}"
        )


def _lengths(name: str, lengths: ArrayLike | None, query: Array) -> Array | None:
    if lengths is None:
        return None
    lengths = checks.integers("attention", name, lengths)
    return lengths[0] if query.ndim == 3 and lengths.shape == (1,) else lengths


def _booleans(mask: ArrayLike) -> Array:
    mask = checks.array("attention", "mask", mask)
    if mask.dtype != jnp.bool_:
        raise TypeError(f"attention: mask must be boolean, got {mask.dtype}")
    return mask


def _per_score(x: Array, query: Array) -> Array:
    """A bias or mask with the axes [N, T, S], and a batch axis only if the query has one."""
    if query.ndim == 3 and x.ndim == 4 and x.shape[0] == 1:
        return x[0]
    return lax.expand_dims(x, range(3 - x.ndim))


def _segments(ids: Any, query: Array, keys: int) -> dict[str, Array | None]:
    names = "query_segment_ids", "key_segment_ids"
    if ids is None:
        return dict.fromkeys(names)
    rank, queries = query.ndim - 2, query.shape[-3]
    is_pair = isinstance(ids, tuple) or (
        isinstance(ids, list) and len(ids) == 2 and jnp.asarray(ids[0]).ndim == rank
    )
    if (len(ids) != 2) if is_pair else (queries != keys):
        raise ValueError(
            f"attention: for {queries} queries and {keys} keys, segment_ids must be a pair: "
            "those of the queries, and those of the keys"
        )

    def checked(x: ArrayLike, tokens: int) -> Array:
        x = checks.array("attention", "segment_ids", x)
        if x.size != 0 and not jnp.issubdtype(x.dtype, jnp.integer):
            raise TypeError(f"attention: segment_ids must hold integers, got {x.dtype}")
        if x.shape not in ((1, tokens), (tokens,)):
            checks.shape("attention", "segment_ids", x.shape, *query.shape[:-3], tokens)
        # Saturating, as lengths do, would make all large ids equal.
        return (x[0] if x.ndim > rank else x).astype(jnp.int32)

    return dict(
        zip(names, map(checked, ids if is_pair else (ids, ids), (queries, keys)), strict=True)
    )
