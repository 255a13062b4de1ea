"""The two axes of a mesh that a model uses. Either may be absent."""

from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

DATA, MODEL = "data", "model"


def check(mesh: Mesh) -> None:
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, got {type(mesh).__name__}")
    if not {DATA, MODEL} & set(mesh.axis_names):
        raise ValueError(f"mesh must have an axis {DATA!r} or {MODEL!r}, got {mesh.axis_names}")
    if not mesh.local_devices:
        raise ValueError("mesh has no device of this process")


def size_of(mesh: Mesh, axis: str) -> int:
    return mesh.shape.get(axis, 1)


def spec(mesh: Mesh, *axes: str | None) -> P:
    """Leaves out the axes that `mesh` lacks."""
    return P(*(axis if axis in mesh.axis_names else None for axis in axes))
