"""The keys and values that a decoder keeps between steps."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._core import checks, placement
from jaxops._core import rows as picking
from jaxops._core.dispatch import Kernel
from jaxops._core.export import exportable
from jaxops._core.op import Op, public
from jaxops._ops import kv_int8, kv_storage


def _store(stored: Array, tokens: Array, slots: Array) -> Array:
    """Writes tokens [..., t, k, *d] to `slots` [..., t, k] of [..., k, s, *d], if they exist."""
    if stored.size == 0:
        return stored

    def store_head(stored: Array, tokens: Array, slots: Array) -> Array:
        return stored.at[slots].set(tokens, mode="drop")

    store = picking.for_each(jax.vmap(store_head, (0, 1, 1)), slots.ndim - 2)
    return store(stored, kv_storage.narrowed_for(stored, tokens), slots)


def _reference(
    cached_key: Array,
    cached_value: Array,
    filled: Array,
    overflowed: Array,
    key_scale: Array | None,
    value_scale: Array | None,
    key: Array,
    value: Array,
    lengths: Array | None,
) -> tuple[Array, ...]:
    capacity, tokens = cached_key.shape[-2], key.shape[-3]
    filled = filled.clip(0, capacity)
    wanted = tokens if lengths is None else lengths.clip(0, tokens)
    count = jnp.minimum(wanted, capacity - filled)
    steps = jnp.arange(tokens, dtype=jnp.int32)
    slots = jnp.where(steps < count[..., None], filled[..., None] + steps, capacity)
    slots = kv_storage.after(slots, key, value)
    scales = []
    if key_scale is not None and value_scale is not None:
        key, new_key_scale = kv_int8.rounded(key)
        value, new_value_scale = kv_int8.rounded(value)
        scales.append(_store(key_scale, new_key_scale, slots))
        scales.append(_store(value_scale, new_value_scale, slots))
    stored = _store(cached_key, key, slots), _store(cached_value, value, slots)
    return *stored, filled + count, overflowed | (count < wanted), *scales


def _kind(cached_key: Array, key: Array, **_: object) -> str:
    use = "decoding" if key.shape[-3] <= 16 else "prompt"
    return f"{use}, {'int8' if cached_key.dtype == jnp.int8 else 'floats'}"


# In the order of a `KVCache`'s fields.
_STATE = "cached_key", "cached_value", "filled", "overflowed", "key_scale", "value_scale"

_op = Op(
    "kv_cache_append",
    "cached_key: ... k s d, cached_value: ... k s e, filled: ..., overflowed: ...,"
    "key_scale: ... k s, value_scale: ... k s, key: ... t k d, value: ... t k e, lengths: ...?",
    _reference,
    split="k",
    kernels={"cuda": Kernel(kind=_kind)},
    aliases={name: result for result, name in enumerate(_STATE)},
    public_name="KVCache.append",
)


@exportable
@dataclasses.dataclass(frozen=True, eq=False)
class KVCache(kv_storage.Stores):
    """The keys and values of one attention layer, for `attention(query, cache)`.

    A pytree that is never changed: its methods return a new one, which reuses the
    memory of the old when that is donated to `jit` or carried by a loop. The layout is private,
    except that every leaf starts with the batch axis, and the KV heads are the second axis of
    those that have one. That is enough to shard it.

    Attributes:
        lengths: int32 [B]. How many tokens each row holds.
        overflowed: bool [B]. Whether a token did not fit, or `take` found no such row, since the
            last `truncate`. Attention then gives that row NaN, and outside `jit` it raises.
    """

    _key: Array  # [B, K, S, D]: decoding streams through one head's tokens.
    _value: Array
    lengths: Array
    overflowed: Array
    _key_scale: Array | None = None  # [B, K, S], for int8.
    _value_scale: Array | None = None
    _key_channels: Array | None = None  # [B, K, D], for int8: those that keys have used.

    @classmethod
    def create(
        cls,
        batch: int,
        capacity: int,
        kv_heads: int,
        head_dim: int,
        *,
        value_dim: int | None = None,
        dtype: DTypeLike = jnp.float16,
        sharding: placement.Sharding = None,
    ) -> "KVCache":
        """An empty cache with room for `capacity` tokens in each of `batch` rows.

        Args:
            value_dim: The size of a value, if it is not `head_dim`.
            dtype: float32, bfloat16, float16, or int8, which keeps a float32 scale for each
                token and head.
            sharding: How devices divide the axes [batch, kv_heads]: a `NamedSharding`, or under
                `jax.set_mesh` a `PartitionSpec`. Each device makes only its own shard.
        """
        op = "KVCache.create"
        size = functools.partial(kv_storage.checked_size, op)
        heads = size("batch", batch), size("kv_heads", kv_heads), size("capacity", capacity)
        key, value, *scales = kv_storage.stores(op, heads, head_dim, value_dim, dtype)
        fields = [key, value, (heads[:1], jnp.int32), (heads[:1], bool)]
        if scales:
            fields += [*scales, ((*heads[:2], head_dim), bool)]
        sharding = placement.checked(op, sharding, {"batch": heads[0], "kv_heads": heads[1]})
        return cls(*placement.zeros(fields, sharding))

    @property
    def capacity(self) -> int:
        return self._key.shape[-2]

    @public
    def append(
        self,
        key: ArrayLike,
        value: ArrayLike,
        lengths: ArrayLike | None = None,
        *,
        implementation: str | None = None,
    ) -> "KVCache":
        """Stores new tokens after each row's own, rounded to the cache's dtype.

        Tokens beyond the capacity are dropped, and set the row's `overflowed`. A number beyond the
        dtype's range is stored as NaN. Only a float32 cache keeps the derivatives of keys and
        values; asking another for them raises.

        Args:
            key: [B, T, K, D], of any float dtype.
            value: [B, T, K, Dv].
            lengths: [B]. How many of each row's T tokens are real; clamped to [0, T]. Pass the
                same lengths to `attention` as `query_seq_lengths`.
            implementation: "xla", "native", or None for the fastest.
        """
        op = _op.public_name
        key, value = checks.floats(op, "key", key), checks.floats(op, "value", value)
        lengths = None if lengths is None else checks.integers(op, "lengths", lengths)
        state = _op(
            **self._operands(),
            filled=self.lengths,
            overflowed=self.overflowed,
            key=kv_storage.incoming(op, key, self.dtype, implementation),
            value=kv_storage.incoming(op, value, self.dtype, implementation),
            lengths=lengths,
            implementation=implementation,
        )
        cache = KVCache(*state)
        if self._key_channels is None:
            return cache
        channels = self._key_channels | kv_int8.used_channels(key, lengths)
        return dataclasses.replace(cache, _key_channels=channels)

    @public
    def truncate(self, lengths: ArrayLike) -> "KVCache":
        """Keeps at most `lengths` ([B], or one for all) tokens, and clears `overflowed`."""
        lengths = checks.integers("KVCache.truncate", "lengths", lengths)
        if lengths.ndim:
            checks.shape("KVCache.truncate", "lengths", lengths.shape, *self.lengths.shape)
        kept = jnp.clip(lengths, 0, self.lengths)
        cleared = kept > self.lengths  # Plain zeros would lose their Auto sharding.
        return dataclasses.replace(self, lengths=kept, overflowed=cleared)

    @public
    def take(self, rows: ArrayLike) -> "KVCache":
        """The cache whose row i is this one's `rows[i]`, as beam search needs.

        With as many rows as before it works in place, at a cost that follows the lengths. A row
        that does not exist, such as -1, raises; inside `jit` it is empty and `overflowed`.
        """
        return _take(self, picking.checked("KVCache.take", rows, self.lengths))

    @public
    def read(self) -> tuple[Array, Array]:
        """A copy of the keys [B, S, K, D] and values [B, S, K, Dv], zero past each row's length.

        They have the cache's dtype, or float32 if that is int8.
        """
        held = jnp.arange(self.capacity)[:, None, None] < self.lengths[..., None, None, None]

        def tokens(stored: Array, scale: Array | None) -> Array:
            return jnp.where(held, kv_storage.decoded(stored, scale).swapaxes(-3, -2), 0)

        keys = tokens(self._key, self._key_scale)
        if self._key_channels is not None:
            keys *= self._key_channels[..., None, :, :]
        return keys, tokens(self._value, self._value_scale)

    def _check_whole(self, op: str, result: Array) -> None:
        """Where `result` is no tracer, its rows of NaN can be explained."""
        if not isinstance(result, jax.core.Tracer) and self.overflowed.any():
            raise ValueError(
                f"{op}: the cache has overflowed its capacity of {self.capacity} tokens, "
                "or took a row that does not exist; make one with more room"
            )


@jax.jit
def _take(cache: KVCache, rows: Array) -> KVCache:
    def take(cache: KVCache, rows: Array) -> KVCache:
        names, channels = ("_key", "_value", "_key_scale", "_value_scale"), cache._key_channels
        stores = {name: x for name in names if (x := getattr(cache, name)) is not None}
        lengths = picking.picked(cache.lengths, rows)
        moved = picking.picked_tokens(tuple(stores.values()), rows, lengths)
        return KVCache(
            **dict(zip(stores, moved, strict=True)),
            lengths=lengths,
            overflowed=picking.picked(cache.overflowed, rows, missing=True),
            _key_channels=None if channels is None else picking.picked(channels, rows),
        )

    return placement.rearranged(take, cache, rows)
