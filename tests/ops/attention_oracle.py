"""Attention in float64 NumPy, one query at a time, and caches to compare with it."""

import numpy as np
from jax import lax

import jaxops
from jaxops._ops import kv_int8
from tests.support import f64, normal

# With an int8 cache, a kernel may round queries and weights to 16 bits, each by up to 2^-16.
INT8_TOLERANCE = 3e-4


def oracle(
    query,
    key,
    value,
    bias=None,
    mask=None,
    *,
    scale=None,
    is_causal=False,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    local_window_size=None,
    softcap=None,
    kv_indices=None,
    segment_ids=None,
    alibi_slopes=None,
    sinks=None,
):
    """The output and the residual."""
    query, key, value = f64(query), f64(key), f64(value)
    (batch, queries, heads, width), (_, keys, kv_heads, _) = query.shape, key.shape
    bias = np.broadcast_to(0.0 if bias is None else f64(bias), (batch, heads, queries, keys))
    mask = np.broadcast_to(True if mask is None else mask, bias.shape)
    left, right = np.broadcast_to(np.inf if local_window_size is None else local_window_size, 2)
    if not isinstance(segment_ids, tuple):
        segment_ids = segment_ids, segment_ids
    slopes = np.zeros(heads) if alibi_slopes is None else f64(alibi_slopes)
    sinks = np.full(heads, -np.inf) if sinks is None else f64(sinks)
    out = np.zeros((batch, queries, heads, value.shape[-1]))
    residual = np.full(out.shape[:-1], -np.inf)

    def length(lengths, row, size):
        return size if lengths is None else min(max(int(lengths[row]), 0), size)

    for row in range(batch):
        real_queries = length(query_seq_lengths, row, queries)
        real_keys = length(key_value_seq_lengths, row, keys)
        for i in range(real_queries):
            lined_up = key_value_seq_lengths is None and queries == keys
            position = i if lined_up else i + max(real_keys - real_queries, 0)
            seen = np.arange(keys) if kv_indices is None else np.asarray(kv_indices[row][i])
            seen = seen[(seen >= 0) & (seen < real_keys)]
            seen = seen[
                (position - seen <= left) & (seen - position <= (0 if is_causal else right))
            ]
            if segment_ids[0] is not None:
                seen = seen[segment_ids[1][row, seen] == segment_ids[0][row, i]]
            for head in range(heads):
                kv_head, own = head // (heads // kv_heads), seen[mask[row, head, i, seen]]
                scores = key[row, own, kv_head] @ query[row, i, head]
                scores *= width**-0.5 if scale is None else scale
                if softcap is not None:
                    scores = softcap * np.tanh(scores / softcap)
                scores += bias[row, head, i, own] - slopes[head] * abs(position - own)
                if (peak := scores.max(initial=sinks[head])) != -np.inf:
                    weights = np.exp(scores - peak)
                    total = weights.sum() + np.exp(sinks[head] - peak)
                    out[row, i, head] = weights @ value[row, own, kv_head] / total
                    residual[row, i, head] = peak + np.log(total)
    return out, residual


def inputs(batch, queries, keys, heads=4, kv_heads=2, width=16, value_width=None, dtype=np.float32):
    """Unit normal query, key and value."""
    return (
        normal(0, batch, queries, heads, width, dtype=dtype),
        normal(1, batch, keys, kv_heads, width, dtype=dtype),
        normal(2, batch, keys, kv_heads, value_width or width, dtype=dtype),
    )


def cache_of(key, value, dtype, lengths=None, capacity=None):
    batch, keys, kv_heads, width = key.shape
    cache = jaxops.KVCache.create(
        batch, capacity or keys, kv_heads, width, value_dim=value.shape[-1], dtype=dtype
    )
    return cache.append(key, value, lengths)


def store_int8_unturned(monkeypatch):
    """To compare the bits that `append` stores: two products need not agree in their last."""
    monkeypatch.setattr(kv_int8, "turned", lambda x, *_, **__: x.astype(np.float32))


def attend_between_appends(cache, query, key):
    """A loop that tempts XLA to copy the cache: it reads it between two updates."""

    def step(_, carry):
        cache, query = carry
        cache = cache.append(key, key)
        query = jaxops.attention(query, cache, is_causal=True)
        return cache.append(query[:, :, : key.shape[2]], key), query

    return lax.fori_loop(0, 5, step, (cache, query))


def random_indices(seed, batch, queries, keys, count):
    """Distinct keys in no order, with a tenth of them replaced by -1."""
    rng = np.random.default_rng(seed)
    indices = rng.random((batch, queries, keys)).argsort()[..., :count]
    return np.where(rng.random(indices.shape) < 0.1, -1, indices).astype(np.int32)
