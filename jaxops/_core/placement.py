"""Makes and rearranges state, such as a cache, that is sharded on its leading axes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxops._core.sharding import mesh_of, shard_count

Sharding = NamedSharding | P | None
Types = tuple[jax.ShapeDtypeStruct, ...]


def checked(op: str, sharding: Sharding, axes: Mapping[str, int]) -> NamedSharding | None:
    """A user's sharding of the leading `axes`, which are given by name and size."""
    if sharding is None:
        return None
    if isinstance(sharding, P):
        mesh, spec = jax.sharding.get_abstract_mesh(), sharding
        if mesh.empty:
            raise ValueError(f"{op}: a PartitionSpec needs jax.set_mesh; or pass a NamedSharding")
    elif isinstance(sharding, NamedSharding):
        mesh, spec = sharding.mesh, sharding.spec  # type: ignore[assignment]
    else:
        raise TypeError(
            f"{op}: sharding must be a NamedSharding or a PartitionSpec, "
            f"got {type(sharding).__name__}"
        )
    if any(spec[len(axes) :]):
        raise ValueError(f"{op}: sharding may only cut [{', '.join(axes)}], got {spec}")
    for (axis, size), entry in zip(axes.items(), spec, strict=False):
        names = jax.tree.leaves(entry)
        if not set(names) <= {*mesh.explicit_axes, *mesh.auto_axes}:
            raise ValueError(f"{op}: {entry!r} is not among the mesh's Explicit and Auto axes")
        if size % (devices := shard_count(mesh, entry)):
            raise ValueError(
                f"{op}: {axis} must be a multiple of the {devices} devices of {entry!r}, got {size}"
            )
    return NamedSharding(mesh, P(*spec[: len(axes)]))


def zeros(fields: Sequence[tuple[Any, Any]], sharding: NamedSharding | None) -> tuple[Array, ...]:
    """Of these shapes and dtypes, in one call, and with no device holding more than its shard."""
    types = tuple(jax.ShapeDtypeStruct(*field) for field in fields)
    if sharding is not None and isinstance(sharding.mesh, Mesh):
        # With no operand and no set mesh, nothing else tells `jit` which devices to use.
        each = tuple(sharding.update(spec=P(*sharding.spec[: x.ndim])) for x in types)
        return jax.jit(_zeros, static_argnums=(0, 1), out_shardings=each)(types, sharding)
    return _jitted_zeros(types, sharding)


def _zeros(types: Types, sharding: NamedSharding | None) -> tuple[Array, ...]:
    def placed(x: Array) -> Array:
        if sharding is None:
            return x
        mesh, spec = sharding.mesh, sharding.spec[: x.ndim]
        if mesh.explicit_axes:
            x = jax.reshard(x, NamedSharding(mesh, _only(spec, mesh.explicit_axes)))
        if mesh.auto_axes:
            x = lax.with_sharding_constraint(x, NamedSharding(mesh, _only(spec, mesh.auto_axes)))
        return x

    return tuple(placed(jnp.zeros(x.shape, x.dtype)) for x in types)


_jitted_zeros = jax.jit(_zeros, static_argnums=(0, 1))


def rearranged(function: Callable[..., Any], state: Any, *others: Array) -> Any:
    """`function(state, *others)`, which moves entries along each leaf's first axis.

    Its gathers would reject Explicit shardings. The new leaves are sharded as the old ones, but
    for a first axis that its devices no longer divide.
    """
    mesh = mesh_of(jax.tree.leaves((state, others)))
    if not mesh.explicit_axes:
        return function(state, *others)

    def like(old: Array, new: jax.ShapeDtypeStruct) -> NamedSharding:
        first, *rest = jax.typeof(old).sharding.spec
        first = None if new.shape[0] % shard_count(mesh, first) else first
        return NamedSharding(mesh, P(first, *rest))

    def hidden(shardings: Any) -> Callable[..., Any]:
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)

    with jax.sharding.use_abstract_mesh(mesh):
        shapes = jax.eval_shape(hidden(NamedSharding(mesh, P())), state, *others)
        return hidden(jax.tree.map(like, state, shapes))(state, *others)


def _only(spec: Sequence[Any], names: Sequence[Any]) -> P:
    return P(*(tuple(n for n in jax.tree.leaves(entry) if n in names) or None for entry in spec))
