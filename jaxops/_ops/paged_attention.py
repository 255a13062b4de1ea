"""Causal attention of packed sequences to a pool of pages."""

import functools
from typing import Any

from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.op import Op, public
from jaxops._ops import attention_cuda, attention_settings, kv_int8, paged_channels, pages
from jaxops._ops.paged_attention_reference import reference
from jaxops._ops.paged_kv_cache import PagedKVCache

_op = Op(
    "paged_attention",
    "query: ... t n d, cached_key: ...? p k s d, cached_value: ...? p k s e,"
    "key_scale: ...? p k s, value_scale: ...? p k s,"
    f"{pages.OPERANDS}, {attention_settings.OPERANDS} -> t n e, t n",
    reference,
    split="n k?",
    kernels={"cuda": attention_cuda.PAGED_KERNEL},
)


@public
def paged_attention(
    query: ArrayLike,
    pool: PagedKVCache,
    page_indices: ArrayLike,
    kv_lengths: ArrayLike,
    cu_seqlens: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    local_window_size: attention_settings.Window | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    return_residual: bool = False,
    implementation: str | None = None,
) -> Any:
    """Causal attention for R sequences whose queries are packed, and whose keys lie in pages.

    One call mixes prompts and decoding. The other keywords are those of `attention`.

    Args:
        query: [T, N, D]. Each sequence's queries are its last tokens.
        pool: It must already hold their keys and values, from `pool.write`.
        page_indices: [R, columns]. Token j of sequence i lies in the page at [i, j // page_size].
            The keys of a page outside the pool, such as -1, or past the table are hidden.
        kv_lengths: [R]. Each sequence's tokens, the new ones included. What a page holds past
            them never matters, even NaN.
        cu_seqlens: [R + 1]. Sequence i has the queries `cu_seqlens[i]:cu_seqlens[i + 1]`, which
            may be none. A query of no sequence gives zeros, and takes no time.
        local_window_size: How many keys before its own a query sees.

    Returns:
        [T, N, Dv] in the dtype of `query`, or a pair of that and the residual, float32 [T, N].
    """
    op = _op.name
    query = checks.floats(op, "query", query)
    if not isinstance(pool, PagedKVCache):
        raise TypeError(f"{op}: pool must be a PagedKVCache, got {type(pool).__name__}")
    checks.shape(op, "query", query.shape, *pool._rows, "T", "N", D=pool._key.shape[-1])
    if (heads := query.shape[-2]) % pool.kv_heads:
        raise ValueError(
            f"{op}: the pool's heads must divide the query's {heads}, got {pool.kv_heads}"
        )
    table = pages.operands(op, pool._rows, page_indices, kv_lengths, cu_seqlens)
    attend = functools.partial(
        _op,
        **pool._operands(),
        **table,
        **attention_settings.of_scores(op, query, scale, softcap, alibi_slopes, sinks),
        **attention_settings.of_window(op, local_window_size)[0],
        residual=bool(return_residual),
        implementation=implementation,
    )
    if pool._key_channels is None:
        return attend(query=query)
    within = paged_channels.within(query, pool._key_channels, **table)
    return kv_int8.attended(attend, within, implementation)
