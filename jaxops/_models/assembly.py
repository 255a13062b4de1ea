"""Reads the tensors of a source onto the devices, as the weights that its config declares."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxops._files import tensors
from jaxops._files.conversion import converted
from jaxops._files.tensors import FLOATS, Tensor
from jaxops._models import parallel
from jaxops._models.memory import Arena
from jaxops._models.parameters import Parameter
from jaxops._models.source import Source
from jaxops._quant.array import QuantizedArray, repacked_in_place


def assemble(
    source: Source,
    declared: Any,
    mesh: Mesh | None,
    dtype: np.dtype | None = None,
    progress: Callable[[float], object] = lambda fraction: None,
) -> Any:
    """The weights of a pytree of `Parameter`s.

    Args:
        dtype: If given, that of all tensors but the matrices.
        progress: Is told what fraction of them has been read.
    """
    shards = parallel.shards_of(mesh)
    pieces = [piece for whole in jax.tree.leaves(declared) for piece in whole.pieces]
    parallel.check_count(shards.count, pieces, source.tensors)
    holders = parallel.local_shards(mesh) if mesh else {0: []}
    total = sum(source.tensors[x.name].nbytes for x in pieces) * len(holders) / shards.count
    done = 0

    def count(size: int) -> None:
        nonlocal done
        progress(min((done := done + size) / total, 1.0))

    def read(shard: int) -> Any:
        return jax.tree.map(_Reader(source, (shards, shard), arena, count, dtype).read, declared)

    def read_on(shard: int, devices: Sequence[Any]) -> list[Any]:
        with jax.set_mesh(None), jax.default_device(devices[0]):
            own = read(shard)
            return [jax.device_put(own, device) for device in devices]

    arena = Arena()
    with arena.expecting(int(total)):
        source.read_tokenizer()  # While the arena gets its first pages.
        if mesh is None:
            weights = read(0)
        else:
            on_each_device = [x for holder in holders.items() for x in read_on(*holder)]
            weights = parallel.joined(declared, on_each_device, mesh)
    progress(1.0)
    return weights


class _Reader:
    """Reads one shard. `count` is told the bytes of matrices as they come."""

    def __init__(
        self,
        source: Source,
        shard: tuple[parallel.Shards, int],
        arena: Arena,
        count: Callable[[int], None],
        dtype: np.dtype | None,
    ) -> None:
        self._dtype = dtype
        self._tensors, self._shard, self._arena, self._count = source.tensors, shard, arena, count

    def read(self, whole: Parameter) -> Any:
        if whole.kind == "matrix":
            parts = (parallel.cut(self._tensors[x.name], x, *self._shard) for x in whole.pieces)
            if whole.stays_apart:
                return tuple(self._stacked([part]) for part in parts)
            runs = itertools.groupby(parts, lambda tensor: tensor.kind)
            stacks = tuple(self._stacked(list(run)) for _, run in runs)
            return stacks if whole.parts else stacks[0]
        values = [parallel.cut(self._small(x), x, *self._shard) for x in whole.pieces]
        if self._dtype is not None or whole.kind == "float32" or len({x.dtype for x in values}) > 1:
            values = [x.astype(np.float32 if self._dtype is None else self._dtype) for x in values]
        return _on_device(np.concatenate(values, axis=-1))

    def _small(self, parameter: Parameter) -> np.ndarray:
        tensor = self._tensors[parameter.name]
        tensor = tensor if tensor.kind in FLOATS else converted(parameter.name, tensor, "f32")
        return tensor.values().reshape(parameter.shape)

    def _stacked(self, parts: Sequence[Tensor]) -> Array | QuantizedArray:
        """Matrices of one type, one below the other. Each expert's are stacked by themselves."""
        kind, (*experts, _, width) = parts[0].kind, parts[0].shape
        heights = [part.shape[-2] for part in parts]
        data = self._arena.empty((math.prod(experts), sum(heights), parts[0].row_bytes), np.uint8)
        for part, matrices in zip(parts, np.split(data, np.cumsum(heights[:-1]), 1), strict=True):
            for index, matrix in enumerate(matrices):
                self._fill(matrix, part, index * len(matrix))
        data, scale = data.reshape(*experts, *data.shape[1:]), None
        if kind in FLOATS:
            return _on_device(data.view(FLOATS[kind]))
        if any(part.scale for part in parts):  # Each part keeps its own, so there is one per row.
            scales = [part.row_scales(range(part.rows)).reshape(*experts, -1) for part in parts]
            scale = _on_device(np.concatenate(scales, axis=-1))
        padding = -width % tensors.block_size(kind)
        return jax.tree.map(_on_device, repacked_in_place(data, scale, kind, padding))

    def _fill(self, matrix: np.ndarray, tensor: Tensor, first: int) -> None:
        for rows in tensors.chunks(len(matrix), tensor.width):
            tensor.read(first + rows.start, matrix[rows.start : rows.stop])
            self._count(len(rows) * tensor.row_bytes)


def _on_device(values: np.ndarray) -> Array:
    # Waiting keeps host copies from piling up in front of a GPU.
    return jax.device_put(values).block_until_ready()
