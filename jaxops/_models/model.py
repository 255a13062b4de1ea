"""A loaded model. It packs padded rows of tokens for the decoder, on one device or on a mesh."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike, DTypeLike

from jaxops._core import checks
from jaxops._core.derivatives import differentiable_like
from jaxops._core.export import at_most
from jaxops._core.op import public
from jaxops._models import cache as caches
from jaxops._models import decoder, parallel
from jaxops._models.blocks import Room, Tokens
from jaxops._models.blocks.key_values import KeyValues
from jaxops._models.cache import Cache
from jaxops._models.decoder import Config, Weights
from jaxops._models.parallel import DATA, MODEL, Shards
from jaxops._models.pytrees import pytree, static
from jaxops._text.tokenizer import Tokenizer


@pytree
class Model:
    """A language model, as `load` returns it: a pytree whose leaves are its weights.

    Pass it to a jitted function as an argument. Weights that are closed over are compiled into
    the program, which is slow and copies them.

    Attributes:
        config: Its architecture.
        tokenizer: Has `encode` and `decode`; None if the model came without one.
    """

    weights: Weights
    config: Config = static()
    tokenizer: Tokenizer | None = static()
    mesh: Mesh | None = static()

    def __repr__(self) -> str:
        return f"Model({self.config}, {len(self.config.layers)} layers)"

    def init_cache(self, batch: int, capacity: int, *, dtype: DTypeLike | None = None) -> Cache:
        """An empty cache for `batch` sequences of up to `capacity` tokens.

        Args:
            dtype: Of keys and values; float16 by default. A recurrent state is always float32.
        """
        sizes = {"batch": batch, "capacity": capacity}
        batch, capacity = (checks.size("init_cache", *named) for named in sizes.items())
        if at_most(batch, -1) or at_most(capacity, -1):
            raise ValueError(f"init_cache: the sizes must not be negative, got {sizes}")
        dtype = jnp.float16 if dtype is None else dtype
        return _empty_cache(self.config, self.mesh, Room(batch, capacity, dtype))

    @public
    def __call__(
        self,
        tokens: ArrayLike,
        cache: Cache | None = None,
        *,
        lengths: ArrayLike | None = None,
        last_only: bool = False,
    ) -> tuple[Array, Cache]:
        """Reads `tokens` after those in `cache`. It is pure, so `jit`, `vmap` and `grad` apply.

        Args:
            tokens: [B, T] ids.
            cache: From `init_cache` or an earlier call; None starts an empty one of capacity T.
                Under `grad` it must be None, or of float32.
            lengths: [B], the real tokens of each right-padded row. Padding leaves no trace in the
                cache, and its logits mean nothing.
            last_only: Computes only the logits that follow each row's last real token, [B, 1, V].

        Returns:
            The float32 logits [B, T, V], and the cache with the new tokens.

        Raises:
            ValueError: A token is outside the vocabulary, or the cache is full. Inside `jit`,
                such a row's logits are NaN instead.
        """
        tokens = checks.integers("model", "tokens", tokens)
        checks.shape("model", "tokens", tokens.shape, "batch", "length")
        batch, length = tokens.shape
        counts = jnp.full(batch, length) if lengths is None else lengths
        counts = checks.integers("model", "lengths", counts)
        checks.shape("model", "lengths", counts.shape, batch)
        expected = len(self.config.blocks), [batch]
        if cache is None:
            logits, cache = _read_afresh(self, tokens, counts, last_only)
        elif (found := (len(cache.states), list(cache.lengths.shape))) == expected:
            logits, cache = _read(self, tokens, cache, counts, last_only)
        else:
            message = "model: cache must have {} blocks and a batch of {}, got {} and {}"
            raise ValueError(message.format(*expected, *found))
        if not isinstance(logits, jax.core.Tracer):
            _explain_nan(self.config.vocab_size, tokens, counts, cache)
        return logits, cache


def _explain_nan(vocab_size: int, tokens: Array, lengths: Array, cache: Cache) -> None:
    strays = ((tokens < 0) | (tokens >= vocab_size)) & _is_real(lengths, tokens.shape[1])
    if strays.any():
        stray = jnp.max(tokens, where=strays, initial=jnp.iinfo(tokens.dtype).min)
        raise ValueError(f"model: the token {stray} is outside the vocabulary of {vocab_size}")
    if cache.overflowed.any():
        raise ValueError(
            f"model: the cache has overflowed its capacity of {caches.limit(cache)} tokens; "
            "make one with more room"
        )


def _is_real(lengths: Array, length: int) -> Array:
    return jnp.arange(length) < lengths[:, None]


@jax.jit(static_argnums=(0, 1, 2))
def _empty_cache(config: Config, mesh: Mesh | None, room: Room) -> Cache:
    if mesh is None:
        states = tuple(block.empty_state(room) for block in config.blocks)
        return Cache(states, jnp.zeros(room.rows, jnp.int32))
    count = parallel.size_of(mesh, DATA)
    if room.rows % count:
        raise ValueError(
            f"the mesh's {DATA!r} axis of {count} does not divide a batch of {room.rows}; "
            f"the batch can be {count}, {2 * count}, {3 * count}, ..."
        )
    own = dataclasses.replace(room, rows=room.rows // count, shards=shards_of(mesh))
    empty = functools.partial(_empty_cache, config, None, own)
    return parallel.per_device(empty, mesh, (), _cache_specs(jax.eval_shape(empty), mesh))()


def _cache_specs(cache: Cache, mesh: Mesh) -> Any:
    rows: Any = parallel.spec(mesh, DATA)
    return Cache(caches.specs(cache.states, mesh), rows)


def shards_of(mesh: Mesh | None) -> Shards:
    return Shards(parallel.size_of(mesh, MODEL))


def specs(model: Model, mesh: Mesh) -> Any:
    weights = parallel.weight_specs(model.config.declared, model.weights, mesh)
    return dataclasses.replace(model, weights=weights)


def _read_locally(
    model: Model, ids: Array, cache: Cache, lengths: Array, last_only: bool
) -> tuple[Array, Cache]:
    """`model(...)` with no checks. On a mesh, it takes one device's shard and rows."""
    (batch, length), shards = ids.shape, shards_of(model.mesh)
    lengths = lengths.clip(0, length)
    steps, real = jnp.arange(length, dtype=jnp.int32), _is_real(lengths, length)
    # Not an `arange` in a decoding step, which XLA would compute anew for each layer.
    counts = jnp.maximum(lengths, int(length == 1))
    bounds = jnp.cumulative_sum(counts, dtype=jnp.int32, include_initial=True)
    places = jnp.where(real, bounds[:-1, None] + steps, batch * length)

    def packed(x: Array) -> Array:
        if length == 1 or batch == 1:
            return jnp.where(real, x, 0).ravel()
        return jnp.zeros(batch * length, x.dtype).at[places].set(x, mode="drop")

    positions = packed(cache.lengths[:, None] + steps)
    kv_lengths = jnp.where(lengths > 0, cache.lengths + lengths, 0)
    tokens = Tokens(bounds, lengths, kv_lengths, positions, None, None, length)
    config, weights = model.config.within(caches.limit(cache)), model.weights
    h, states = decoder.hidden_states(config, weights, packed(ids), cache.states, tokens, shards)
    if last_only and length not in (0, 1):
        places = jnp.take_along_axis(places, jnp.maximum(lengths - 1, 0)[:, None], axis=1)
    if length != 1 and h.size != 0:
        h = jnp.take(h, places, axis=0, mode="fill", fill_value=0)
    h = h.reshape(*places.shape, config.hidden_size)
    cache = Cache(states, cache.lengths + lengths)
    h *= jnp.where(cache.overflowed, jnp.nan, 1)[:, None, None]
    return decoder.logits(config, weights, h, shards), cache


@jax.jit(static_argnums=4)
def _read(
    model: Model, ids: Array, cache: Cache, lengths: Array, last_only: bool
) -> tuple[Array, Cache]:
    read, mesh = functools.partial(_read_locally, last_only=last_only), model.mesh
    if mesh is None:
        return read(model, ids, cache, lengths)
    rows, states = parallel.spec(mesh, DATA), _cache_specs(cache, mesh)
    shardings = jax.tree.map(functools.partial(NamedSharding, mesh), (rows, states, rows))
    inputs = jax.device_put((ids, cache, lengths), shardings)
    in_specs = specs(model, mesh), rows, states, rows
    return parallel.per_device(read, mesh, in_specs, (rows, states))(model, *inputs)


def _read_afresh(model: Model, ids: Array, lengths: Array, last_only: bool) -> tuple[Array, Cache]:
    """On a cache of float16, with the derivatives of one of float32, which lose nothing."""
    leaves, structure = jax.tree.flatten((model, ids, lengths))

    def narrowed(state: Any) -> Any:
        is_wide = isinstance(state, KeyValues)
        return jax.tree.map(lambda x: x.astype(jnp.float16), state) if is_wide else state

    def reading_into(dtype: DTypeLike) -> Any:
        def read(*leaves: Array) -> tuple[Array, Cache]:
            model, ids, lengths = jax.tree.unflatten(structure, leaves)
            empty = model.init_cache(*ids.shape, dtype=dtype)
            logits, cache = _read(model, ids, empty, lengths, last_only)
            return logits, Cache(tuple(map(narrowed, cache.states)), cache.lengths)

        return public(read)

    return differentiable_like(reading_into(jnp.float16), reading_into(jnp.float32))(*leaves)
