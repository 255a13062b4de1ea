"""Where the tokens of packed sequences lie in a pool of pages.

ffi/common/ops/pages.h says the same for the kernels.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.signature import Shape

OPERANDS = "page_indices: ...? r m, kv_lengths: ...? r, cu_seqlens: ...? bounds"


def checked_table(
    op: str, rows: Shape, page_indices: ArrayLike, kv_lengths: ArrayLike
) -> tuple[Array, Array]:
    page_indices = checks.integers(op, "page_indices", page_indices)
    kv_lengths = checks.integers(op, "kv_lengths", kv_lengths)
    checks.shape(op, "page_indices", page_indices.shape, *rows, "R", "columns")
    checks.shape(op, "kv_lengths", kv_lengths.shape, *rows, R=page_indices.shape[-2])
    return page_indices, kv_lengths


def operands(
    op: str, rows: Shape, page_indices: ArrayLike, kv_lengths: ArrayLike, cu_seqlens: ArrayLike
) -> dict[str, Array]:
    page_indices, kv_lengths = checked_table(op, rows, page_indices, kv_lengths)
    bounds = checks.integers(op, "cu_seqlens", cu_seqlens)
    checks.shape(op, "cu_seqlens", bounds.shape, *rows, **{"R+1": kv_lengths.shape[-1] + 1})
    # Bounds that never decrease keep any two sequences from sharing a token.
    bounds = lax.cummax(bounds, len(rows))
    return {"page_indices": page_indices, "kv_lengths": kv_lengths, "cu_seqlens": bounds}


def count_at_most(bounds: Array, x: Array) -> Array:
    """How many of `bounds` are at most each of `x`."""
    return jnp.sum(bounds <= x[..., None], axis=-1, dtype=jnp.int32)


class Table:
    """The pages of R sequences, and of one more with none."""

    def __init__(self, page_indices: Array, pool: Array) -> None:
        # Each ends in a page outside the pool.
        self.lines = jnp.pad(page_indices, (0, 1), constant_values=-1)
        self.pages, self.page_size = pool.shape[0], pool.shape[2]
        self.capacity = page_indices.shape[1] * self.page_size

    def locate(self, sequence: Array, position: Array) -> tuple[Array, Array]:
        """A token's page and its offset there. The page is `pages` if it is outside the pool."""
        page = self.lines.at[sequence, position // self.page_size].get(mode="clip")
        exists = (position >= 0) & (page >= 0) & (page < self.pages)
        return jnp.where(exists, page, self.pages), position % self.page_size


class NewTokens:
    """The new tokens of R sequences, and of one more that owns the padding and has no length."""

    def __init__(self, tokens: int, kv_lengths: Array, cu_seqlens: Array) -> None:
        self.tokens = tokens
        self.begin = cu_seqlens.clip(0, tokens)
        self.count = jnp.pad(self.begin[1:] - self.begin[:-1], (0, 1))
        # Of all its tokens, of which the new ones are the last.
        self.length = jnp.pad(kv_lengths.clip(0), (0, 1))

    @property
    def first_position(self) -> Array:
        """Negative where the length is too short to count all the new tokens."""
        return self.length - self.count

    def owners(self) -> tuple[Array, Array]:
        """Each new token's sequence, and its index among the new tokens of that."""
        tokens = jnp.arange(self.tokens, dtype=jnp.int32)
        owner = (count_at_most(self.begin, tokens) - 1) % self.begin.size
        return owner, tokens - self.begin[owner]

    def locate(self, table: Table) -> tuple[Array, Array]:
        """The page and the offset of each new token."""
        owner, index = self.owners()
        return table.locate(owner, self.first_position[owner] + index)


# The heads are a batch axis of the next two, or XLA would not keep them on their devices.
def entries(pool: Array, page: Array, offset: Array) -> Array:
    """[..., k, s, *d] of a pool [pages, k, page_size, *d], for tokens [..., s]."""
    *others, count = page.shape
    slots = jnp.stack([page, offset], axis=-1)[..., None, :, :]
    slots = jnp.broadcast_to(slots, (*others, pool.shape[1], count, 2))
    within = tuple(range(page.ndim + 1, page.ndim + pool.ndim - 2))
    axes = lax.GatherDimensionNumbers(within, (0, 2), (0, 2), (1,), (len(others),))
    return lax.gather(pool, slots, axes, (1, 1, 1, *pool.shape[3:]), mode="clip")


def with_entries(pool: Array, page: Array, offset: Array, new: Array) -> Array:
    """The pool with `new` [t, k, *d] in the pages [t] that it has, at the offsets [t, k]."""
    slots = jnp.stack(jnp.broadcast_arrays(page[:, None], offset), axis=-1)
    axes = lax.ScatterDimensionNumbers(tuple(range(2, new.ndim)), (0, 2), (0, 2), (1,), (1,))
    return lax.scatter(pool, slots, new, axes, mode="drop")


def use(tokens: Array, kv_lengths: Array) -> str:
    """Whether a call with `tokens` [..., T, heads, size] is tuned as decoding or as a prompt."""
    return "decoding" if tokens.shape[-3] <= max(kv_lengths.shape[-1], 16) else "prompt"
