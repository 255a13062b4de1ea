"""Tensor parallelism, derived from the splits that blocks declare. All collectives are here.

Each device runs the decoder on its own shard, inside one `shard_map`. The matrices into a block are
cut by rows and those out of it by columns, so what a device computes is one term of a sum.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxops._files import tensors
from jaxops._files.tensors import Tensor
from jaxops._models.parameters import Dimension, Parameter, Split, length, runs

DATA, MODEL = "data", "model"  # The mesh's axes for rows and for shards. Either may be absent.


@dataclasses.dataclass(frozen=True)
class Shards:
    """The devices that share a model, as one of them sees them. With one, nothing travels."""

    count: int = 1

    def units(self, split: Split) -> int:
        """How many a device has, in whole or in part."""
        return max(split.count // self.count, 1)

    def devices_per_unit(self, split: Split) -> int:
        return max(self.count // split.count, 1)

    def length(self, split: Split) -> int:
        return self.units(split) * -(-split.size // self.devices_per_unit(split))

    def indices(self, dimension: Dimension, shard: int) -> np.ndarray:
        """The entries that a shard holds. A unit that does not divide repeats its last one."""
        found, start = [], 0
        for run in runs(dimension):
            own = np.arange(run if isinstance(run, int) else self.length(run))
            if isinstance(run, Split):
                unit, place = divmod(shard, self.devices_per_unit(run))
                size = self.units(run) * run.size
                own = unit * size + np.minimum(place * own.size + own, size - 1)
            found.append(start + own)
            start += length(run)
        return np.concatenate(found)

    def part(self, x: Array, dimension: Dimension, axis: int) -> Array:
        """This device's entries along an axis of `x`, which every device has whole."""
        if self.count == 1 or not any(isinstance(run, Split) for run in runs(dimension)):
            return x
        each = jnp.asarray(np.stack([self.indices(dimension, i) for i in range(self.count)]))
        return jnp.take(x, each[lax.axis_index(MODEL)], axis, mode="clip")

    def sum(self, term: Array) -> Array:
        return lax.psum(term, MODEL) if self.count > 1 else term

    def own(self, ids: Array, split: Split) -> Array:
        """Ids as this device counts. Those of others fall outside, for which the ops give zeros."""
        return ids - lax.axis_index(MODEL) * self.length(split) if self.count > 1 else ids

    def whole_units(self, x: Array, split: Split) -> Array:
        """Where devices divide a unit, joins their parts of it along the last axis."""
        if (devices := self.devices_per_unit(split)) == 1:
            return x
        axis, first = x.ndim - 1, lax.axis_index(MODEL) // devices * devices
        parts = lax.dynamic_slice_in_dim(lax.all_gather(x, MODEL, axis=axis), first, devices, axis)
        return lax.collapse(parts, axis)[..., : split.size]


def check_mesh(mesh: Mesh) -> None:
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
    if not {DATA, MODEL} & set(mesh.axis_names):
        raise ValueError(f"mesh must have an axis {DATA!r} or {MODEL!r}, got {mesh.axis_names}")
    if not mesh.local_devices:
        raise ValueError("mesh has no device of this process")


def size_of(mesh: Mesh | None, axis: str) -> int:
    return mesh.shape.get(axis, 1) if mesh else 1


def shards_of(mesh: Mesh | None) -> Shards:
    return Shards(size_of(mesh, MODEL))


def check_batch(batch: int, mesh: Mesh | None) -> None:
    if batch % (count := size_of(mesh, DATA)):
        raise ValueError(
            f"the mesh's {DATA!r} axis of {count} does not divide a batch of {batch}; "
            f"the batch can be {count}, {2 * count}, {3 * count}, ..."
        )


def check_count(count: int, declared: Sequence[Parameter], stored: Mapping[str, Tensor]) -> None:
    """Raises unless the model divides into `count` shards."""
    every_run = (run for x in declared for dim in x.dims for run in runs(dim))
    splits = dict.fromkeys(run for run in every_run if isinstance(run, Split))
    by_columns = [x for x in declared if x.kind == "matrix" and _by_columns(x)]

    def obstacles(count: int) -> Iterator[str]:
        for split in splits:
            if split.count % count and not (split.is_divisible and count % split.count == 0):
                yield f"the {split.count} {split.units}"
        for matrix in by_columns:
            block = tensors.block_size(kind := stored[matrix.name].kind)
            for columns in map(length, runs(matrix.dims[-1])):
                if count > 1 and columns % (count * block):
                    yield f"the {columns} columns of {matrix.name} into {kind} blocks of {block}"

    if obstacle := next(obstacles(count), None):
        most = min((split.count for split in splits if not split.is_divisible), default=count)
        usable = [size for size in range(1, most + 1) if not any(obstacles(size))]
        raise ValueError(
            f"the mesh's {MODEL!r} axis of {count} does not divide {obstacle}; "
            f"its size can be {', '.join(map(str, usable))}"
        )


def _by_columns(matrix: Parameter) -> bool:
    return matrix.split_axis == len(matrix.dims) - 1


def cut(tensor: Any, parameter: Parameter, shards: Shards, shard: int) -> Any:
    """A shard of a matrix, which is read without the rest, or of the values of a small tensor."""
    axis = parameter.split_axis
    if axis is None or shards.count == 1:
        return tensor
    indices = shards.indices(parameter.dims[axis], shard)
    if parameter.kind != "matrix":
        return np.take(tensor, indices, axis)
    if _by_columns(parameter):
        return tensors.take_columns(tensor, indices)
    return (tensors.take_matrices if axis + 2 < len(tensor.shape) else tensors.take)(
        tensor, indices
    )


def uncut(parts: Sequence[np.ndarray], parameter: Parameter, shards: Shards, block: int) -> Any:
    """Undoes `cut`, from each shard's values, or its blocks of `block` columns."""
    if len(parts) == 1:
        return parts[0]
    axis = parameter.split_axis
    assert axis is not None
    step = block if _by_columns(parameter) else 1
    each = [shards.indices(parameter.dims[axis], i)[::step] for i in range(shards.count)]
    return np.concatenate(parts, axis).take(np.unique(each, return_index=True)[1], axis)


def spec(mesh: Mesh, *axes: str | None) -> P:
    """Leaves out the axes that `mesh` lacks."""
    return P(*(axis if axis in mesh.axis_names else None for axis in axes))


def weight_specs(declared: Any, weights: Any, mesh: Mesh) -> Any:
    def of_leaf(parameter: Parameter, x: Array) -> P:
        axis = parameter.split_axis
        if axis is None or axis >= x.ndim:  # A matrix that is cut by columns has whole row scales.
            return P()
        if axis + 1 < x.ndim and len(runs(parameter.dims[axis])) > 1:
            # One below the other, the shards would have the whole matrix's shape with its rows in
            # another order, and a checkpoint of either could be restored into the other.
            axis += 1
        return spec(mesh, *[None] * axis, MODEL)

    return jax.tree.map(lambda p, w: jax.tree.map(lambda x: of_leaf(p, x), w), declared, weights)


def shards_in(parameter: Parameter, weight: Any, mesh: Mesh | None) -> list[Any]:
    """Undoes `joined` for one array or packed matrix. One that is not split is its only shard."""
    if mesh is None or parameter.split_axis is None or size_of(mesh, MODEL) == 1:
        return [weight]
    axes = weight_specs(parameter, weight, mesh)
    weight = jax.device_put(weight, jax.tree.map(lambda x: NamedSharding(mesh, x), axes))

    def on(device: jax.Device, x: Array) -> Array:
        return next(shard.data for shard in x.addressable_shards if shard.device == device)

    holders = sorted(local_shards(mesh).items())
    return [jax.tree.map(functools.partial(on, devices[0]), weight) for _, devices in holders]


def local_shards(mesh: Mesh) -> dict[int, list[jax.Device]]:
    """The devices of this process, by the number of the shard that they hold."""
    holders: dict[int, list[jax.Device]] = {}
    for place, device in np.ndenumerate(mesh.devices):
        if device in mesh.local_devices:
            shard = dict(zip(mesh.axis_names, place, strict=True)).get(MODEL, 0)
            holders.setdefault(shard, []).append(device)
    return holders


def joined(declared: Any, on_each_device: Sequence[Any], mesh: Mesh) -> Any:
    """Sharded arrays, from the weights on each device of this process."""

    def join(axes: P, *parts: Array) -> Array:
        shape = list(parts[0].shape)
        if MODEL in axes:
            shape[axes.index(MODEL)] *= size_of(mesh, MODEL)
        sharding = NamedSharding(mesh, axes)
        return jax.make_array_from_single_device_arrays(tuple(shape), sharding, parts)

    return jax.tree.map(join, weight_specs(declared, on_each_device[0], mesh), *on_each_device)


def per_device(function: Callable[..., Any], mesh: Mesh, inputs: Any, outputs: Any) -> Any:
    # Unchecked, since what is gathered would be typed as differing between devices.
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def own_rows(x: Array) -> Array:
    """Inside `per_device`, this device's part of `x`, if the data axis divides its rows."""
    if DATA not in jax.sharding.get_abstract_mesh().manual_axes:
        return x
    return x.reshape(lax.axis_size(DATA), -1, *x.shape[1:])[lax.axis_index(DATA)]


def all_rows(x: Array) -> Array:
    """Undoes `own_rows`."""
    mesh = jax.sharding.get_abstract_mesh()
    is_split = DATA in mesh.manual_axes and mesh.shape[DATA] > 1
    return lax.all_gather(x, DATA, tiled=True) if is_split else x


def of_first_shard(x: Array) -> Array:
    """Inside `per_device`, the integers of the first device that has the same rows."""
    axes = tuple(name for name in jax.sharding.get_abstract_mesh().manual_axes if name != DATA)
    return lax.psum(jnp.where(lax.axis_index(axes) == 0, x, 0), axes) if axes else x
