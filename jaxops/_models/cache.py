"""A model's cache, and what generation does to one besides reading tokens into it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops import KVCache
from jaxops._models.layers import pytree
from jaxops._models.mixers import MambaHistory, MambaState


@pytree
class Cache:
    """What a model keeps of the tokens that it has read.

    Attributes:
        layers: The state of each layer's mixer.
        lengths: [B], the tokens that each row has read.
    """

    layers: tuple[KVCache | MambaState | MambaHistory, ...]
    lengths: Array

    @property
    def overflowed(self) -> Array:
        """[B]: whether a row has read more than fits, which makes its logits NaN."""
        flags = (state.overflowed for state in self.layers if isinstance(state, KVCache))
        return next(flags, jnp.zeros(self.lengths.shape, bool))


def _changed(cache: Cache, kind: type, change: Callable[[Any], Any]) -> Cache:
    layers = (change(state) if isinstance(state, kind) else state for state in cache.layers)
    return Cache(tuple(layers), cache.lengths)


def is_recurrent(cache: Cache) -> bool:
    return not all(isinstance(state, KVCache) for state in cache.layers)


def with_history(cache: Cache, depth: int) -> Cache:
    """An empty cache whose recurrent layers have room to undo `depth` tokens."""
    return _changed(cache, MambaState, lambda state: MambaHistory.like(state, depth))


def recording(cache: Cache, on: bool) -> Cache:
    """While it is on, layers that have a history keep their state after every token."""
    return _changed(cache, MambaHistory, lambda state: dataclasses.replace(state, recording=on))


def rewound(cache: Cache, lengths: Array) -> Cache:
    """Forgets all but `lengths` tokens. Recurrent layers must have recorded the others."""
    cache = _changed(cache, KVCache, lambda state: state.truncate(lengths))
    cache = _changed(cache, MambaHistory, lambda state: state.undo(cache.lengths - lengths))
    return Cache(cache.layers, lengths)


def grown(cache: Cache, capacity: int) -> Cache:
    return _changed(cache, KVCache, lambda state: state._with_capacity(capacity))


def in_float16(cache: Cache) -> Cache:
    """For one whose keys and values are float32."""

    def narrowed(x: Array) -> Array:
        return x.astype(jnp.float16) if x.dtype == jnp.float32 else x

    return _changed(cache, KVCache, lambda state: jax.tree.map(narrowed, state))
