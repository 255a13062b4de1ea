"""Interleaved rows: the order in which the CPU's products read a quantised matrix.

In each *group* of 16 rows, the rows take turns word by word, so that a vector's lanes are rows. A
product with few tokens otherwise spends a third of its arithmetic on making that order.

Bytes [..., rows, row bytes] become [..., groups, words, 64]. No row is 64 bytes long, so a
checkpoint of one layout never has the shape of the other.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxops._core import native, options

GROUP_ROWS, _WORD = 16, 4
TURN_BYTES = GROUP_ROWS * _WORD
_GROUPS_IN_CACHE = 16


def pays(data: Array | np.ndarray) -> bool:
    """Whether these bytes are where the CPU's kernels run, and each shard is whole groups."""
    if data.ndim < 2 or options.current().implementation == "xla":
        return False
    if _platform(data) != "cpu" or not native.backend("cpu").kernels:
        return False
    shape = sharding.shard_shape(data.shape) if (sharding := _sharding(data)) else data.shape
    return math.prod(shape) != 0 and shape[-2] % GROUP_ROWS == 0 and shape[-1] % _WORD == 0


def _platform(data: Array | np.ndarray) -> str:
    if isinstance(data, Array) and not isinstance(data, jax.core.Tracer):
        return next(iter(data.devices())).platform
    device = jax.config.jax_default_device or jax.default_backend()  # type: ignore[attr-defined]
    return getattr(device, "platform", device)


def _sharding(data: Array | np.ndarray) -> NamedSharding | None:
    """If it is known to be cut. A tracer does not tell how Auto axes cut it."""
    is_traced = isinstance(data, jax.core.Tracer)
    sharding = getattr(jax.typeof(data) if is_traced else data, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and any(sharding.spec) else None


def _to_groups(data: Any) -> Any:
    *matrices, rows, row_bytes = data.shape
    groups, words = rows // GROUP_ROWS, row_bytes // _WORD
    turns = data.reshape(*matrices, groups, GROUP_ROWS, words, _WORD).swapaxes(-3, -2)
    return turns.reshape(*matrices, groups, words, TURN_BYTES)


def _turns(data: Array) -> Array:
    return data.reshape(*data.shape[:-1], GROUP_ROWS, _WORD)


def shape_in_rows(shape: tuple[int, ...]) -> tuple[int, ...]:
    *matrices, groups, words, _ = shape
    return *matrices, groups * GROUP_ROWS, words * _WORD


def to_rows(data: Array) -> Array:
    return _turns(data).swapaxes(-3, -2).reshape(shape_in_rows(data.shape))


def take_rows(data: Array, rows: Array) -> Array:
    """The bytes of these rows of a matrix, or of the nearest that exist."""
    count, row_bytes = shape_in_rows(data.shape)
    rows = rows.clip(0, count - 1)
    return _turns(data)[rows // GROUP_ROWS, :, rows % GROUP_ROWS].reshape(*rows.shape, row_bytes)


def interleaved(data: Array) -> Array:
    """Each device keeps its own rows."""
    return _on_each_shard(data, _to_groups, data.ndim + 1, _sharding(data))


def deinterleaved(data: Array) -> Array:
    """Each device keeps its own rows."""
    sharding = _sharding(data)
    if sharding and any(sharding.spec[data.ndim - 1 :]):
        raise ValueError("the last axis of a repacked array's bytes cannot be sharded")
    return _on_each_shard(data, to_rows, data.ndim - 1, sharding)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _on_each_shard(
    data: Array, function: Callable[[Array], Array], ndim: int, sharding: NamedSharding | None
) -> Array:
    if sharding is None:
        return function(data)
    spec, names = P(*sharding.spec[:ndim]), set(jax.tree.leaves(tuple(sharding.spec)))
    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        return jax.shard_map(function, in_specs=spec, out_specs=spec, axis_names=names)(data)


def interleave_in_place(data: np.ndarray) -> np.ndarray:
    """A view of contiguous bytes, which are overwritten: loading then needs no second copy."""
    *matrices, rows, row_bytes = data.shape
    words = data.view(f"u{_WORD}").reshape(-1, GROUP_ROWS, row_bytes // _WORD)
    for first in range(0, len(words), _GROUPS_IN_CACHE):
        some = words[first : first + _GROUPS_IN_CACHE]
        some[:] = some.swapaxes(1, 2).reshape(some.shape)
    return data.reshape(*matrices, rows // GROUP_ROWS, row_bytes // _WORD, TURN_BYTES)
