"""The keys and values of many sequences, in one pool of pages."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._core import checks, export, placement
from jaxops._core.dispatch import Kernel
from jaxops._core.op import Op, public
from jaxops._core.rows import for_each
from jaxops._ops import kv_int8, kv_storage, paged_channels, pages


def _write_row(
    cached_key: Array,
    cached_value: Array,
    key_scale: Array | None,
    value_scale: Array | None,
    key_channels: Array | None,
    key: Array,
    value: Array,
    used_channels: Array,
    page_indices: Array,
    kv_lengths: Array,
    cu_seqlens: Array,
) -> tuple[Array, ...]:
    table = pages.Table(page_indices, cached_key)
    sequences = pages.NewTokens(key.shape[0], kv_lengths, cu_seqlens)
    page, offset = sequences.locate(table)
    offset = jnp.broadcast_to(kv_storage.after(offset, key, value), key.shape[:2])

    def store(stored: Array, tokens: Array) -> Array:
        return pages.with_entries(stored, page, offset, kv_storage.narrowed_for(stored, tokens))

    if key_scale is None or value_scale is None or key_channels is None:
        return store(cached_key, key), store(cached_value, value)
    (key, new_key_scale), (value, new_value_scale) = kv_int8.rounded(key), kv_int8.rounded(value)
    channels = paged_channels.accumulated(used_channels, key_channels, table, sequences)
    pool = cached_key, cached_value, key_scale, value_scale, key_channels
    return tuple(map(store, pool, (key, value, new_key_scale, new_value_scale, channels)))


def _reference(key: Array, **others: Array | None) -> tuple[Array, ...]:
    return for_each(_write_row, key.ndim - 3)(key=key, **others)


def _kind(cached_key: Array, key: Array, kv_lengths: Array, **_: object) -> str:
    return f"{pages.use(key, kv_lengths)}, {'int8' if cached_key.dtype == jnp.int8 else 'floats'}"


# In the order of a `PagedKVCache`'s fields.
_STATE = "cached_key", "cached_value", "key_scale", "value_scale", "key_channels"

_op = Op(
    "paged_kv_cache_write",
    "cached_key: ... p k s d, cached_value: ... p k s e, key_scale: ... p k s,"
    "value_scale: ... p k s, key_channels: ... p k s w,"
    f"key: ... t k d, value: ... t k e, used_channels: ... t k w, {pages.OPERANDS}",
    _reference,
    split="k",
    kernels={"cuda": Kernel(kind=_kind)},
    aliases={name: result for result, name in enumerate(_STATE)},
    public_name="PagedKVCache.write",
)


@export.exportable
@dataclasses.dataclass(frozen=True, eq=False)
class PagedKVCache(kv_storage.Stores):
    """One attention layer's keys and values for many sequences, for `paged_attention`.

    It is a pool of pages, each with room for `page_size` tokens. The caller deals out the pages,
    and keeps each sequence's length and its list of them.

    A pytree that is never changed: its methods return a new one, which reuses the memory of the
    old when that is donated to `jit` or carried by a loop. The layout is private, except that
    every leaf starts with the axes [pages, kv_heads].
    """

    _key: Array  # [pages, K, page_size, D]: decoding streams through one head's tokens.
    _value: Array
    _key_scale: Array | None = None  # [pages, K, page_size], for int8.
    _value_scale: Array | None = None
    _key_channels: Array | None = None  # For int8; see `paged_channels`.

    @classmethod
    def create(
        cls,
        pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        *,
        value_dim: int | None = None,
        dtype: DTypeLike = jnp.float16,
        sharding: placement.Sharding = None,
    ) -> "PagedKVCache":
        """A pool of zeros.

        Args:
            value_dim: The size of a value, if it is not `head_dim`.
            dtype: float32, bfloat16, float16 or int8, as for a `KVCache`.
            sharding: How devices divide the axes [pages, kv_heads]: a `NamedSharding`, or under
                `jax.set_mesh` a `PartitionSpec`. Each device makes only its own shard. The ops
                keep heads on their devices, but gather sharded pages.
        """
        op = "PagedKVCache.create"
        sizes = {"pages": pages, "kv_heads": kv_heads, "page_size": page_size}
        slots = tuple(kv_storage.checked_size(op, *size, least=1) for size in sizes.items())
        if export.at_most(2**31, vectors := slots[0] * slots[1] * slots[2]):
            raise ValueError(
                f"{op}: pages * page_size * kv_heads must be under 2**31, got {vectors}"
            )
        fields = kv_storage.stores(op, slots, head_dim, value_dim, dtype)
        if fields[2:]:
            fields += [((*slots, paged_channels.words(head_dim)), jnp.uint32)]
        sharding = placement.checked(op, sharding, {"pages": slots[0], "kv_heads": slots[1]})
        return cls(*placement.zeros(fields, sharding))

    @property
    def pages(self) -> int:
        return self._key.shape[-4]

    @property
    def kv_heads(self) -> int:
        return self._key.shape[-3]

    @property
    def page_size(self) -> int:
        return self._key.shape[-2]

    @public
    def write(
        self,
        key: ArrayLike,
        value: ArrayLike,
        page_indices: ArrayLike,
        kv_lengths: ArrayLike,
        cu_seqlens: ArrayLike,
        *,
        implementation: str | None = None,
    ) -> "PagedKVCache":
        """Stores each sequence's new tokens as its last, rounded as `KVCache.append` does.

        The last three arguments are those of `paged_attention`, so `kv_lengths` counts the new
        tokens too. A token of no sequence, or whose page is outside the pool, is dropped. No two
        may go to the same place.

        Args:
            key: [T, K, D], of any float dtype.
            value: [T, K, Dv].
            implementation: "xla", "native", or None for the fastest.
        """
        op, rows = _op.public_name, self._rows
        key, value = checks.floats(op, "key", key), checks.floats(op, "value", value)
        checks.shape(op, "key", key.shape, *rows, "T", K=self.kv_heads, D=self._key.shape[-1])
        state = _op(
            **self._operands(),
            key_channels=self._key_channels,
            key=kv_storage.incoming(op, key, self.dtype, implementation),
            value=kv_storage.incoming(op, value, self.dtype, implementation),
            used_channels=None if self._key_channels is None else paged_channels.of_each(key),
            **pages.operands(op, rows, page_indices, kv_lengths, cu_seqlens),
            implementation=implementation,
        )
        return PagedKVCache(*state)

    @public
    def copy_pages(self, source: ArrayLike, destination: ArrayLike) -> "PagedKVCache":
        """Copies page `source[i]` to `destination[i]`, as before a write to a page that is shared.

        All are read before any is written. A pair with a page outside the pool, such as -1, is
        skipped. The others' destinations must differ.
        """
        op = "PagedKVCache.copy_pages"
        self._check_unmapped(op)
        source = checks.integers(op, "source", source)
        destination = checks.integers(op, "destination", destination)
        checks.shape(op, "source", source.shape, "n")
        checks.shape(op, "destination", destination.shape, n=source.size)
        return _copy_pages(self, source, destination)

    @public
    def read(self, page_indices: ArrayLike, kv_lengths: ArrayLike) -> tuple[Array, Array]:
        """A copy of each sequence's keys [R, S, K, D] and values [R, S, K, Dv].

        S is all that the table has room for. They are zero past a length and in a page outside
        the pool, and have the pool's dtype, or float32 if that is int8.
        """
        self._check_unmapped(op := "PagedKVCache.read")
        return _read(self, *pages.checked_table(op, (), page_indices, kv_lengths))

    @property
    def _rows(self) -> tuple[int, ...]:
        """The leading axes of a stack of pools."""
        return self._key.shape[:-4]

    def _check_unmapped(self, op: str) -> None:
        if self._rows:
            raise ValueError(f"{op}: a stack of {list(self._rows)} pools needs jax.vmap")


@jax.jit
def _copy_pages(pool: PagedKVCache, source: Array, destination: Array) -> PagedKVCache:
    def copy(pool: PagedKVCache, source: Array, destination: Array) -> PagedKVCache:
        exists = (source >= 0) & (source < pool.pages) & (destination >= 0)
        to = jnp.where(exists, destination, pool.pages)
        return jax.tree.map(
            lambda x: x.at[to].set(x.at[source].get(mode="clip"), mode="drop"), pool
        )

    return placement.rearranged(copy, pool, source, destination)


@jax.jit
def _read(pool: PagedKVCache, page_indices: Array, kv_lengths: Array) -> tuple[Array, Array]:
    def gather(pool: PagedKVCache, page_indices: Array, kv_lengths: Array) -> PagedKVCache:
        table = pages.Table(page_indices, pool._key)
        positions = jnp.arange(table.capacity, dtype=jnp.int32)
        positions = jnp.where(positions < kv_lengths[:, None], positions, -1)
        page, offset = table.locate(jnp.arange(kv_lengths.size)[:, None], positions)

        def held(x: Array) -> Array:
            exists = jnp.expand_dims(page < pool.pages, (1, *range(3, x.ndim)))
            return jnp.where(exists, pages.entries(x, page, offset), 0)

        return jax.tree.map(held, pool)

    own = placement.rearranged(gather, pool, page_indices, kv_lengths)  # A page for each sequence.
    keys = kv_storage.decoded(own._key, own._key_scale)
    if own._key_channels is not None:
        keys *= paged_channels.unpacked(own._key_channels, keys.shape[-1])
    return keys.swapaxes(1, 2), kv_storage.decoded(own._value, own._value_scale).swapaxes(1, 2)
