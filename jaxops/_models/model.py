"""A loaded model. It packs padded rows of tokens for the decoder, on one device or on a mesh."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

from jaxops._core import checks, derivatives
from jaxops._core.export import at_most
from jaxops._core.op import public
from jaxops._models import cache as caches
from jaxops._models import decoder, disassembly, effective, parallel, uncached
from jaxops._models.adapters import lora as adapters
from jaxops._models.adapters.lora import LoRA
from jaxops._models.blocks import Room, Tokens
from jaxops._models.blocks.key_values import KeyValues
from jaxops._models.cache import Cache
from jaxops._models.decoder import Config, Weights
from jaxops._models.parallel import DATA, shards_of
from jaxops._models.pytrees import pytree, static
from jaxops._models.uncached import is_real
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
    adapters: tuple[LoRA, ...] = ()

    def __repr__(self) -> str:
        parts = self.config, f"{len(self.config.layers)} layers", *self.adapters
        return f"Model({', '.join(map(str, parts))})"

    def with_adapter(self, lora: LoRA) -> "Model":
        """This model with the changes of `lora`, on top of any that it has. Nothing is copied."""
        adapters.check(lora, self.config)
        return dataclasses.replace(self, adapters=(*self.adapters, lora))

    def merge(self) -> "Model":
        """A plain model, with the adapters added into its matrices.

        Those keep their formats, so the sums are rounded. At 4 bits, a small change is lost.
        """
        return disassembly.merged(self)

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
        if not isinstance(logits, Tracer):
            uncached.explain_strays("model", self.config.vocab_size, tokens, counts)
            _explain_overflow(cache)
        return logits, cache

    @public
    def hidden_states(
        self,
        tokens: ArrayLike,
        *,
        lengths: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        remat: bool = True,
        max_segments: int | None = None,
    ) -> Array:
        """The float32 states [B, T, width] after the final norm. It keeps no cache.

        Args:
            tokens: [B, T] ids. One outside the vocabulary raises, or inside `jit` gives NaN.
            lengths: [B], the real tokens of each right-padded row. Padding gives zeros.
            segment_ids: [B, T]. Each run of equal ids in a row is read as if it were alone.
            remat: A backward pass keeps only each block's input, and computes the rest again.
            max_segments: The most runs in a row; more raise, or inside `jit` give NaN. In plain JAX
                recurrent layers pay for so many, and for traced ids the default is T.
        """
        rows = tokens, lengths, segment_ids
        given, most = uncached.checked("hidden_states", self.config, *rows, max_segments)
        if given[0].size == 0:
            return jnp.zeros((*given[0].shape, self.config.hidden_size), jnp.float32)
        return _run_uncached(uncached.hidden_states, self, given, (), (most, bool(remat)))

    @public
    def token_logprobs(
        self,
        tokens: ArrayLike,
        *,
        temperature: ArrayLike = 1.0,
        return_entropy: bool = False,
        lengths: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        remat: bool = True,
        max_segments: int | None = None,
    ) -> Any:
        """Float32 [B, T - 1]: at [b, t], the log-probability of `tokens[b, t + 1]`.

        It is 0 where that is padding, or the first of a segment. Only a few tokens' logits are in
        memory at a time, in a backward pass too. The other arguments are those of `hidden_states`.

        Args:
            temperature: Divides the logits. It may be traced.
            return_entropy: Gives a pair, with the entropy of each of those distributions.
        """
        op = "token_logprobs"
        given, most = uncached.checked(op, self.config, tokens, lengths, segment_ids, max_segments)
        if not isinstance(temperature, Tracer) and not np.all(np.greater(temperature, 0)):
            raise ValueError(f"{op}: temperature must be positive, got {temperature}")
        divisor = checks.array(op, "temperature", temperature).astype(jnp.float32)
        checks.shape(op, "temperature", divisor.shape)
        if given[0].size == 0:
            results = (jnp.zeros(given[0][:, 1:].shape, jnp.float32),) * 2
        else:
            how = most, bool(remat), bool(return_entropy)
            results = _run_uncached(uncached.token_logprobs, self, given, (divisor,), how)
        return results if return_entropy else results[0]


@jax.jit(static_argnums=(0, 4))
def _run_uncached(
    function: Callable[..., Any], model: Model, rows: Any, shared: Any, static: tuple[Any, ...]
) -> Any:
    def local(model: Model, rows: Any, shared: Any) -> Any:
        model = as_run(model)
        return function(model.config, model.weights, shards_of(model.mesh), *rows, *shared, *static)

    if (mesh := model.mesh) is None:
        return local(model, rows, shared)
    parallel.check_batch(rows[0].shape[0], mesh)
    spec = parallel.spec(mesh, DATA)
    rows = jax.device_put(rows, NamedSharding(mesh, spec))
    in_specs = specs(model, mesh), spec, P()
    return parallel.per_device(local, mesh, in_specs, spec)(model, rows, shared)


def _explain_overflow(cache: Cache) -> None:
    if cache.overflowed.any():
        raise ValueError(
            f"model: the cache has overflowed its capacity of {caches.limit(cache)} tokens; "
            "make one with more room"
        )


@jax.jit(static_argnums=(0, 1, 2))
def _empty_cache(config: Config, mesh: Mesh | None, room: Room) -> Cache:
    if mesh is None:
        states = tuple(block.empty_state(room) for block in config.blocks)
        return Cache(states, jnp.zeros(room.rows, jnp.int32))
    parallel.check_batch(room.rows, mesh)
    count = parallel.size_of(mesh, DATA)
    own = dataclasses.replace(room, rows=room.rows // count, shards=shards_of(mesh))
    empty = functools.partial(_empty_cache, config, None, own)
    return parallel.per_device(empty, mesh, (), _cache_specs(jax.eval_shape(empty), mesh))()


def _cache_specs(cache: Cache, mesh: Mesh) -> Any:
    rows: Any = parallel.spec(mesh, DATA)
    return Cache(caches.specs(cache.states, mesh), rows)


def specs(model: Model, mesh: Mesh) -> Any:
    weights = parallel.weight_specs(model.config.declared, model.weights, mesh)
    whole = jax.tree.map(lambda _: P(), model.adapters)
    return dataclasses.replace(model, weights=weights, adapters=whole)


def as_run(model: Model) -> Model:
    """With the weights that the decoder takes. On a mesh, it takes one device's shard."""
    weights = effective.weights(model.config, model.weights, model.adapters, shards_of(model.mesh))
    return dataclasses.replace(model, weights=weights, adapters=())


def _read_locally(
    model: Model, ids: Array, cache: Cache, lengths: Array, last_only: bool
) -> tuple[Array, Cache]:
    """`model(...)` with no checks. On a mesh, it takes one device's shard and rows."""
    (batch, length), shards = ids.shape, shards_of(model.mesh)
    lengths = lengths.clip(0, length)
    steps, real = jnp.arange(length, dtype=jnp.int32), is_real(lengths, length)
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
    config, weights = model.config.within(caches.limit(cache)), as_run(model).weights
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
    """On a cache of float16. That would lose derivatives, so those are of float32."""
    leaves, structure = jax.tree.flatten((model, ids, lengths))

    def narrowed(state: Any) -> Any:
        is_wide = isinstance(state, KeyValues)
        return jax.tree.map(lambda x: x.astype(jnp.float16), state) if is_wide else state

    @public
    def read(dtype: DTypeLike, *leaves: Array) -> tuple[Array, Cache]:
        model, ids, lengths = jax.tree.unflatten(structure, leaves)
        empty = model.init_cache(*ids.shape, dtype=dtype)
        logits, cache = _read(model, ids, empty, lengths, last_only)
        return logits, Cache(tuple(map(narrowed, cache.states)), cache.lengths)

    @public
    def wide(*leaves: Array) -> tuple[Array, Cache]:
        # Attention has a backward kernel only without a cache, whose derivative is seldom used.
        model, ids, lengths = jax.tree.unflatten(structure, leaves)
        logits, cache = jax.checkpoint(functools.partial(read, jnp.float32))(*leaves)
        if ids.size:
            logits = _run_uncached(uncached.logits, model, (ids, lengths), (), (last_only,))
        return logits, cache

    def rule(own: Callable[..., Any], arrays: Any, tangents: Any) -> Any:
        return own(*arrays), derivatives.jvp(wide, arrays, tangents)[1]

    return derivatives.with_rule(functools.partial(read, jnp.float16), rule)(*leaves)
