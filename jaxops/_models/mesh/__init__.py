"""Models on many devices. Each device runs a narrower model of its own, inside one `shard_map`."""

from jaxops._models.mesh.axes import DATA, check, size_of
from jaxops._models.mesh.loading import assemble
from jaxops._models.mesh.model import MeshModel, cache_specs, own_rows, per_device

__all__ = [
    "DATA",
    "MeshModel",
    "assemble",
    "cache_specs",
    "check",
    "own_rows",
    "per_device",
    "size_of",
]
