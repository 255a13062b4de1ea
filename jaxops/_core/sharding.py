"""Runs an op on each device's own rows, whatever kind of mesh its operands are on.

JAX's young sharding interfaces are confined to this file.
"""

import dataclasses
from collections.abc import Callable, Sequence, Set
from typing import Any

import jax
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxops._core.signature import Operand, Shape

Function = Callable[..., tuple[Array, ...]]
Axes = tuple[Any, ...]  # The mesh axes, or None, of each row dimension.


@dataclasses.dataclass(frozen=True)
class Layout:
    """For every dimension of the operands and results, the row dimension it is, or None."""

    rows: Shape
    operands: tuple[tuple[int | None, ...], ...]
    result_cores: tuple[Shape, ...]

    @classmethod
    def of(
        cls, operands: Sequence[Operand], arrays: Sequence[Array], result_cores: Sequence[Shape]
    ) -> "Layout":
        rows = operands[0].leading_shape(arrays[0])

        def dims(operand: Operand, x: Array) -> tuple[int | None, ...]:
            leading = operand.leading_shape(x)
            numbered = enumerate(leading, len(rows) - len(leading))
            core = (None,) * len(operand.core)
            return tuple(i if size == rows[i] else None for i, size in numbered) + core

        return cls(rows, tuple(map(dims, operands, arrays)), tuple(result_cores))

    @property
    def results(self) -> tuple[tuple[int | None, ...], ...]:
        return tuple((*range(len(self.rows)), *(None,) * len(core)) for core in self.result_cores)

    def row_axes(self, specs: Sequence[P]) -> Axes:
        """How to split the rows: each dimension as the first operand that splits it does."""
        axes: list[Any] = [None] * len(self.rows)
        used: set[str] = set()
        for dims, spec in zip(self.operands, specs, strict=True):
            for row, entry in zip(dims, spec, strict=False):
                names = set(jax.tree.leaves(entry))
                if row is not None and axes[row] is None and not names & used:
                    axes[row] = entry
                    used |= names
        return tuple(axes)


def _specs(arrays: Sequence[Sequence[int | None]], axes: Axes) -> tuple[P, ...]:
    return tuple(P(*(None if row is None else axes[row] for row in dims)) for dims in arrays)


def _shardings(mesh: Any, specs: Sequence[P]) -> tuple[NamedSharding, ...]:
    return tuple(NamedSharding(mesh, spec) for spec in specs)


def _mesh(arrays: Sequence[Array]) -> AbstractMesh:
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _typed_row_axes(layout: Layout, arrays: Sequence[Array]) -> Axes:
    return layout.row_axes([jax.typeof(x).sharding.spec for x in arrays])


def varying_like(x: Array, *others: Array) -> Array:
    """Inside `shard_map`, types `x` as differing between devices wherever the others do.

    A reference needs this for a constant that starts a loop's carry.
    """
    wanted = frozenset().union(*(jax.typeof(other).manual_axis_type.varying for other in others))
    missing = wanted - jax.typeof(x).manual_axis_type.varying
    return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def align(layout: Layout, arrays: Sequence[Array]) -> tuple[Array, ...]:
    """Gives the operands one type: the same split of the rows, and whole cores."""
    arrays = tuple(varying_like(x, *arrays) for x in arrays)
    mesh = _mesh(arrays)
    if not mesh.explicit_axes:
        return arrays
    specs = _specs(layout.operands, _typed_row_axes(layout, arrays))
    return jax.reshard(arrays, _shardings(mesh, specs))


def _without_explicit_axes(function: Function, layout: Layout) -> Function:
    """Hides Explicit shardings from `function`, whose gathers and reshapes would reject them."""

    def wrapped(*arrays: Array) -> tuple[Array, ...]:
        mesh = _mesh(arrays)
        if not mesh.explicit_axes:
            return function(*arrays)
        results = _shardings(mesh, _specs(layout.results, _typed_row_axes(layout, arrays)))
        with jax.sharding.use_abstract_mesh(mesh):
            axes = mesh.explicit_axes
            return jax.sharding.auto_axes(function, axes=axes, out_sharding=results)(*arrays)

    return wrapped


def per_device(kernel: Function, reference: Function, layout: Layout, devices: int) -> Function:
    """Calls `kernel` on each device's rows. Left alone, XLA would gather them for a custom call."""

    def wrapped(*arrays: Array) -> tuple[Array, ...]:
        mesh = _mesh(arrays)
        if mesh.auto_axes and mesh.manual_axes:
            # Inside a partial shard_map, custom_partitioning is not told the operands' specs.
            return reference(*arrays)
        if mesh.auto_axes or (mesh.empty and devices > 1):
            return _without_explicit_axes(_partitioned(kernel, layout), layout)(*arrays)
        if not any(_typed_row_axes(layout, arrays)):
            return kernel(*arrays)
        return _on_own_rows(kernel, layout, arrays)

    return wrapped


def plainly(reference: Function, layout: Layout) -> Function:
    """Calls `reference` on each device's rows where their split is known, or leaves it to XLA."""

    def wrapped(*arrays: Array) -> tuple[Array, ...]:
        hidden = _without_explicit_axes(reference, layout)
        if names := set(jax.tree.leaves(_typed_row_axes(layout, arrays))):
            # Only these, since an enclosing `vmap` may have taken others.
            return _on_own_rows(hidden, layout, arrays, names)
        return hidden(*arrays)

    return wrapped


def _on_own_rows(
    function: Function, layout: Layout, arrays: Sequence[Array], names: Set[str] = frozenset()
) -> tuple[Array, ...]:
    axes = _typed_row_axes(layout, arrays)
    with jax.sharding.use_abstract_mesh(_mesh(arrays)):
        return jax.shard_map(
            lambda *local: function(*(varying_like(x, *local) for x in local)),
            in_specs=_specs(layout.operands, axes),
            out_specs=_specs(layout.results, axes),
            axis_names=names,
        )(*arrays)


def _partitioned(kernel: Function, layout: Layout) -> Function:
    """For Auto axes, whose shardings are known only while compiling."""
    factors = [
        [f"core{i}_{j}" if row is None else f"row{row}" for j, row in enumerate(dims)]
        for i, dims in enumerate(layout.operands + layout.results)
    ]
    terms = [" ".join(names) for names in factors]
    count = len(layout.operands)

    def partition(mesh: Any, operands: Any, results: Any) -> Any:
        axes = layout.row_axes([x.sharding.spec for x in operands])
        in_specs, out_specs = _specs(layout.operands, axes), _specs(layout.results, axes)
        return mesh, kernel, _shardings(mesh, out_specs), _shardings(mesh, in_specs)

    def call(*arrays: Array) -> tuple[Array, ...]:
        return kernel(*arrays)

    partitioned = custom_partitioning(call)
    partitioned.def_partition(
        partition=partition,
        infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
        sharding_rule=f"{', '.join(terms[:count])} -> {', '.join(terms[count:])}",
        need_replication_factors=tuple(f for names in factors for f in names if "core" in f),
    )
    return partitioned
