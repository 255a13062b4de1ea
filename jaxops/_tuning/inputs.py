"""Seeded inputs for the trials, made on the host with nothing to compile."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops._ops.kv_cache import KVCache
from jaxops._ops.paged_kv_cache import PagedKVCache
from jaxops._quant.array import QuantizedArray
from jaxops._quant.bit_fields import Half
from jaxops._quant.formats import FORMATS

_POOL = 1_000_003  # A prime, so that no two rows are alike.


@functools.cache
def _pool(dtype: Any) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(_POOL, np.float32).astype(dtype)


def normal(*shape: int, dtype: Any = jnp.float32, seed: int = 0) -> np.ndarray:
    return np.resize(np.roll(_pool(dtype), 77_777 * seed), shape)


def integers(end: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, end, shape, np.int32)


def keys(rows: int) -> np.ndarray:
    return integers(2**31, rows, 2).astype(np.uint32)


def weight(format: str, *shape: int) -> np.ndarray | QuantizedArray:
    """Of a float dtype, or random blocks whose scales are all alike."""
    if format not in FORMATS:
        return normal(*shape, dtype=jnp.dtype(format), seed=1)
    layout = FORMATS[format]
    count = math.prod(shape) // layout.block_size
    blocks = np.random.default_rng(0).integers(0, 256, (count, layout.block_bytes), np.uint8)
    starts = itertools.accumulate((field.nbytes for field in layout.fields), initial=0)
    for field, start in zip(layout.fields, starts, strict=False):
        if isinstance(field, Half):
            blocks[:, start + 1] = 0x20
    if format == "mxfp4":
        blocks[:, 0] = 120
    scale = 0.01 if format == "nvfp4" else None
    return QuantizedArray.from_ggml(blocks, format, shape, global_scale=scale)


def cache(dtype: Any, batch: int, tokens: int, heads: int, size: int, room: int = 0) -> KVCache:
    """Its rows are from half full to full, and have `room` for more."""
    key, value = (normal(batch, tokens, heads, size, seed=seed) for seed in (1, 2))
    lengths = np.linspace(tokens, tokens // 2, batch).astype(np.int32)
    empty = KVCache.create(batch, tokens + room, heads, size, dtype=dtype)
    return empty.append(key, value, lengths, implementation="xla")


def paged(
    dtype: Any, counts: Sequence[int], tokens: int, heads: int, size: int, page_size: int = 16
) -> tuple[Any, ...]:
    """A pool and its table, for sequences of up to `tokens` that end with `counts` new ones.

    They are from half full to full, and their pages are shuffled.
    """
    count, columns = len(counts), -(-tokens // page_size)
    pages = np.random.default_rng(0).permutation(count * columns).astype(np.int32)
    table, lengths = pages.reshape(count, -1), np.linspace(tokens, tokens // 2, count, dtype="i4")
    whole, new = (np.cumsum([0, *sizes], dtype=np.int32) for sizes in (lengths, counts))
    key, value = (normal(whole[-1], heads, size, seed=seed) for seed in (1, 2))
    empty = PagedKVCache.create(table.size, page_size, heads, size, dtype=dtype)
    return empty.write(key, value, table, lengths, whole, implementation="xla"), table, lengths, new
