"""Reads onto each of this process's devices its own share of a model."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxops._models.assembly import Assembler
from jaxops._models.mesh import shares
from jaxops._models.mesh.axes import MODEL, size_of
from jaxops._models.mesh.layers import recast, split_layer
from jaxops._models.mesh.model import MeshModel
from jaxops._models.model import Model
from jaxops._models.source import Source


def assemble(source: Source, mesh: Mesh, progress: Callable[[float], object]) -> MeshModel:
    count = size_of(mesh, MODEL)
    shares.check(source, count)
    holders = _holders(mesh)
    models: list[MeshModel] = []
    done = 0

    def report(fraction: float) -> None:
        progress((done + fraction) / len(holders))

    for index, devices in holders.items():
        with jax.set_mesh(None), jax.default_device(devices[0]):
            share = Assembler(shares.Share(index, count).of(source), report).model()
            models += [jax.device_put(_for_mesh(share, source, mesh), device) for device in devices]
        done += 1

    def joined(split: P, *parts: Array) -> Array:
        shape = list(parts[0].shape)
        if MODEL in split:
            shape[split.index(MODEL)] *= count
        sharding = NamedSharding(mesh, split)
        return jax.make_array_from_single_device_arrays(tuple(shape), sharding, parts)

    return jax.tree.map(joined, models[0].specs(), *models)


def _holders(mesh: Mesh) -> dict[int, list[Any]]:
    """The devices of this process, by the number of the share that they hold."""
    holders = collections.defaultdict(list)
    for place, device in np.ndenumerate(mesh.devices):
        if device in mesh.local_devices:
            holders[dict(zip(mesh.axis_names, place, strict=True)).get(MODEL, 0)].append(device)
    return holders


def _for_mesh(share: Model, source: Source, mesh: Mesh) -> MeshModel:
    model, count = recast(share, MeshModel, config=source.config, mesh=mesh), size_of(mesh, MODEL)
    if count == 1:
        return model
    layers = tuple(split_layer(layer, count) for layer in model.layers)
    return dataclasses.replace(model, layers=layers)
