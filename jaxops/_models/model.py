"""The decoder that every family runs on."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

import jaxops
from jaxops import KVCache
from jaxops._core import checks
from jaxops._core.op import differentiable_like, public
from jaxops._models.cache import Cache, in_float16
from jaxops._models.config import Config
from jaxops._models.layers import MLP, Experts, Norm, Projection, Weight, pytree, static
from jaxops._models.mixers import Attention, Mamba, Span
from jaxops._text.tokenizer import Tokenizer


@pytree
class Layer:
    mixer_norm: Norm
    mixer: Attention | Mamba
    mlp_norm: Norm | None
    mlp: MLP | None
    experts: Experts | None
    residual_multiplier: float = static()

    @jax.jit  # Layers that are alike are then traced and lowered once.
    def __call__(self, h: Array, state: Any, span: Span) -> tuple[Array, Any]:
        y, state = self.mixer(h, self.mixer_norm, state, span)
        h = self._add(h, self.mixer.output, y)
        if self.mlp_norm and self.mlp and self.experts:
            x = self.mlp_norm(h)
            h += self.residual_multiplier * self._complete(self.mlp(x) + self.experts(x))
        elif self.mlp:
            h = self._add(h, self.mlp.down, self.mlp.gate_up(h, self.mlp_norm), gated=True)
        return h, state

    def _add(self, h: Array, projection: Projection, x: Array, gated: bool = False) -> Array:
        return projection.added_to(h, self.residual_multiplier, x, gated=gated)

    def _complete(self, y: Array) -> Array:
        """On a mesh, this adds the other devices' terms."""
        return y


@pytree
class Model:
    """A language model, as `load` returns it: a pytree whose leaves are its weights.

    Pass it to a jitted function as an argument. Weights that are closed over are compiled into
    the program, which is slow and copies them.

    Attributes:
        config: Its architecture.
        tokenizer: Has `encode` and `decode`; None if the model came without one.
    """

    embedding: Weight
    layers: tuple[Layer, ...]
    norm: Norm
    head: Weight | None  # None when it is the embedding table.
    config: Config = static()
    tokenizer: Tokenizer | None = static()

    def __repr__(self) -> str:
        return f"Model({self.config}, {len(self.layers)} layers)"

    def init_cache(self, batch: int, capacity: int, *, dtype: DTypeLike | None = None) -> Cache:
        """An empty cache for `batch` sequences of up to `capacity` tokens.

        Args:
            dtype: Of keys and values; float16 by default. Mamba's state is always float32.
        """
        for name, size in {"batch": batch, "capacity": capacity}.items():
            if checks.static_int("init_cache", name, size) < 0:
                raise ValueError(f"init_cache: {name} must not be negative, got {size}")
        return self._empty_cache(int(batch), int(capacity), jnp.float16 if dtype is None else dtype)

    def _empty_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> Cache:
        states = tuple(layer.mixer.init_state(batch, capacity, dtype) for layer in self.layers)
        return Cache(states, jnp.zeros(batch, jnp.int32))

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
        if tokens.ndim != 2:
            raise ValueError(f"model: tokens must be [batch, length], got {list(tokens.shape)}")
        batch, length = tokens.shape
        counts = None if lengths is None else _counts(lengths, batch, length)
        if cache is None:
            logits, cache = self._read_afresh(tokens, counts, last_only)
        elif (len(cache.layers), cache.lengths.shape) == (len(self.layers), (batch,)):
            logits, cache = self._read(tokens, cache, counts, last_only=last_only)
        else:
            raise ValueError(
                f"model: cache must have {len(self.layers)} layers and a batch of [{batch}], "
                f"got {len(cache.layers)} and {list(cache.lengths.shape)}"
            )
        if not isinstance(logits, jax.core.Tracer):
            self._explain_nan(logits, tokens, counts, cache)
        return logits, cache

    def _explain_nan(
        self, logits: Array, tokens: Array, lengths: Array | None, cache: Cache
    ) -> None:
        strays = _strays(tokens, lengths, self.config.vocab_size)
        if strays.any():
            stray = jnp.max(tokens, where=strays, initial=jnp.iinfo(tokens.dtype).min)
            raise ValueError(
                f"model: the token {stray} is outside the vocabulary of {self.config.vocab_size}"
            )
        if state := next((state for state in cache.layers if isinstance(state, KVCache)), None):
            state._check_whole("model", logits)

    def _read_afresh(
        self, tokens: Array, lengths: Array | None, last_only: bool
    ) -> tuple[Array, Cache]:
        """On a cache of float16, with the derivatives of one of float32, which lose nothing."""
        leaves, structure = jax.tree.flatten((self, tokens, lengths))

        def reading_into(dtype: DTypeLike) -> Any:
            def read(*leaves: Array) -> tuple[Array, Cache]:
                model, tokens, lengths = jax.tree.unflatten(structure, leaves)
                empty = model.init_cache(*tokens.shape, dtype=dtype)
                logits, cache = model._read(tokens, empty, lengths, last_only=last_only)
                return logits, in_float16(cache)

            return public(read)

        return differentiable_like(reading_into(jnp.float16), reading_into(jnp.float32))(*leaves)

    def _read(
        self, tokens: Array, cache: Cache, lengths: Array | None, last_only: bool
    ) -> tuple[Array, Cache]:
        batch, length = tokens.shape
        counts = jnp.full(batch, length, jnp.int32) if lengths is None else lengths
        positions = cache.lengths[:, None] + jnp.arange(length, dtype=jnp.int32)
        span = Span(positions, lengths)

        strays = _strays(tokens, lengths, self.config.vocab_size)[..., None]
        h = self._embed(tokens) * jnp.where(strays, jnp.nan, self.config.embedding_multiplier)
        states = []
        for layer, state in zip(self.layers, cache.layers, strict=True):
            h, state = layer(h, state, span)
            states.append(state)
        if last_only and length > 1:
            h = jnp.take_along_axis(h, jnp.maximum(counts - 1, 0)[:, None, None], axis=1)
        logits = self._logits(self.norm(h)) / self.config.logits_scaling
        return logits, Cache(tuple(states), cache.lengths + counts)

    def _embed(self, tokens: Array) -> Array:
        return jaxops.embed(self.embedding, tokens)

    def _logits(self, h: Array) -> Array:
        return jaxops.linear(h, self.embedding if self.head is None else self.head)


@jax.jit(static_argnums=2)
def _strays(tokens: Array, lengths: Array | None, vocab_size: int) -> Array:
    """Marks the ids that are outside the vocabulary, and not padding."""
    outside = (tokens < 0) | (tokens >= vocab_size)
    if lengths is None:
        return outside
    return outside & (jnp.arange(tokens.shape[1]) < lengths[:, None])


def _counts(lengths: ArrayLike, batch: int, length: int) -> Array:
    counts = checks.integers("model", "lengths", lengths)
    if counts.shape != (batch,):
        raise ValueError(f"model: lengths must be [{batch}], got {list(counts.shape)}")
    return counts.clip(0, length)
