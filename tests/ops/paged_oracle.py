"""Sequences in shuffled pages, and their attention in float64, one sequence at a time."""

import dataclasses

import numpy as np

import jaxops
from tests.ops.attention_oracle import oracle
from tests.support import normal


def bounds_of(counts):
    return np.cumsum([0, *counts], dtype=np.int32)


@dataclasses.dataclass
class Paged:
    """Sequences of `lengths` tokens, of which the last `counts` have queries."""

    lengths: list[int]
    counts: list[int]
    page_size: int = 16
    heads: int = 4
    kv_heads: int = 2
    width: int = 16
    value_width: int | None = None
    tokens: int | None = None  # With the padding.
    capacity: int | None = None
    seed: int = 0

    def __post_init__(self):
        columns = -(-(self.capacity or max(self.lengths)) // self.page_size)
        shape = len(self.lengths), columns * self.page_size, self.kv_heads
        self.key = normal(self.seed + 1, *shape, self.width)
        self.value = normal(self.seed + 2, *shape, self.value_width or self.width)
        self.query = normal(self.seed, self.tokens or sum(self.counts), self.heads, self.width)
        self.pages = len(self.lengths) * columns + 1
        shuffled = np.random.default_rng(self.seed).permutation(self.pages).astype(np.int32)
        self.table = shuffled[1:].reshape(len(self.lengths), columns)

    @property
    def layout(self):
        return self.table, np.int32(self.lengths), bounds_of(self.counts)

    def pool(self, dtype="float32", **settings):
        """It also holds what `key` and `value` have past the lengths."""
        count, capacity = self.key.shape[:2]
        sizes = self.pages, self.page_size, self.kv_heads, self.width
        pool = jaxops.PagedKVCache.create(
            *sizes, value_dim=self.value_width, dtype=dtype, **settings
        )
        packed = (x.reshape(count * capacity, *x.shape[2:]) for x in (self.key, self.value))
        return pool.write(*packed, self.table, [capacity] * count, bounds_of([capacity] * count))

    def expected(self, key=None, value=None, mask=None, **settings):
        """The output and the residual. `mask` [R, S] is False for hidden keys."""
        key, value = (self.key, self.value) if key is None else map(np.asarray, (key, value))
        out = np.zeros((*self.query.shape[:2], value.shape[-1]))
        residual = np.full(out.shape[:2], -np.inf)
        for i, (length, end) in enumerate(zip(self.lengths, np.cumsum(self.counts), strict=True)):
            own = slice(end - self.counts[i], end)
            (out[own],), (residual[own],) = oracle(
                self.query[None, own],
                key[[i], :length],
                value[[i], :length],
                mask=None if mask is None else mask[i, :length],
                is_causal=True,
                **settings,
            )
        return out, residual
