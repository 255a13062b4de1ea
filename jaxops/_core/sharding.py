"""Runs an op on each device's own rows and heads, whatever kind of mesh its operands are on.

JAX's young sharding interfaces are confined to this file.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence, Set
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxops._core.export import is_symbolic
from jaxops._core.signature import Shape

Function = Callable[..., tuple[Array, ...]]

# Each dimension of an operand or result follows a row dimension (by its number), or the op's
# SPLIT dimensions, such as heads, or nothing: then every device has it whole.
SPLIT = -1
Dims = tuple[int | None, ...]
Axes = dict[int, Any]  # The mesh axes that cut each of those.


@dataclasses.dataclass(frozen=True)
class Layout:
    """How the dimensions of one call go together. `shapes` are the operands', then the results'.

    With `sums`, as for gradients, a result that is not SPLIT is a sum over what is.
    """

    operands: tuple[Dims, ...]
    results: tuple[Dims, ...]
    shapes: tuple[Shape, ...]
    sums: bool = False

    def given_results(self) -> "Layout":
        """That of a function with the same results, which takes them too."""
        shapes = self.shapes + self.shapes[len(self.operands) :]
        return Layout(self.operands + self.results, self.results, shapes)

    @property
    def pieces(self) -> int:
        """The most parts into which all the SPLIT dimensions divide."""
        pairs = zip(self.operands + self.results, self.shapes, strict=True)
        sizes = [shape[dims.index(SPLIT)] for dims, shape in pairs if SPLIT in dims]
        return math.gcd(*sizes) if sizes and all(type(n) is int and n for n in sizes) else 1

    @property
    def is_symbolic(self) -> bool:
        """XLA cannot fill in symbolic sizes inside a `shard_map`, and may crash."""
        return any(is_symbolic(*shape) for shape in self.shapes)

    def axes(self, mesh: Any, specs: Sequence[P]) -> Axes:
        """Cuts each dimension as the first operand that cuts it does."""
        axes: Axes = {}
        for dims, spec in zip(self.operands, specs, strict=True):
            for dim, entry in zip(dims, spec, strict=False):
                names = set(jax.tree.leaves(entry))
                if dim is None or dim in axes or not names or names & _names(axes):
                    continue
                if dim != SPLIT or self.pieces % shard_count(mesh, entry) == 0:
                    axes[dim] = entry
        return axes

    def result_shapes(self, local: Sequence[Array]) -> list[Shape]:
        """On a device that has these parts of the operands."""
        sizes = {
            dim: (size, whole)
            for dims, shape, x in zip(self.operands, self.shapes, local, strict=False)
            for dim, whole, size in zip(dims, shape, x.shape, strict=True)
            if size != whole
        }

        def own(dim: int | None, size: int) -> int:
            return size * sizes[dim][0] // sizes[dim][1] if dim in sizes else size

        pairs = zip(self.results, self.shapes[len(local) :], strict=True)
        return [tuple(map(own, dims, shape)) for dims, shape in pairs]

    def typed(self, values: Sequence[Array], dims: Sequence[Dims], arrays: Sequence[Array]) -> Any:
        """Inside `shard_map`, types operands or results as varying wherever any of `arrays` does.

        But a result that is not split, such as a cache's lengths, cannot depend on what is.
        """
        whole = arrays
        if not self.sums and any(SPLIT not in result for result in self.results):
            whole = [x for x, own in zip(arrays, self.operands, strict=True) if SPLIT not in own]
        pairs = zip(values, dims, strict=True)
        return tuple(varying_like(x, *(arrays if SPLIT in own else whole)) for x, own in pairs)

    def completed(self, function: Function, axes: Axes) -> Function:
        """`function` on one device, with the other devices' terms added to its `sums`."""
        if not self.sums or SPLIT not in axes:
            return function

        def summed(*arrays: Array) -> tuple[Array, ...]:
            pairs = zip(function(*arrays), self.results, strict=True)
            return tuple(y if SPLIT in dims else lax.psum(y, axes[SPLIT]) for y, dims in pairs)

        return summed


def _names(axes: Axes) -> set[str]:
    return set(jax.tree.leaves(list(axes.values())))


def _specs(arrays: Sequence[Dims], axes: Axes) -> tuple[P, ...]:
    return tuple(P(*(None if dim is None else axes.get(dim) for dim in dims)) for dims in arrays)


def _shardings(mesh: Any, arrays: Sequence[Dims], axes: Axes) -> tuple[NamedSharding, ...]:
    return tuple(NamedSharding(mesh, spec) for spec in _specs(arrays, axes))


def shard_count(mesh: Any, entry: Any) -> int:
    """Into how many parts one entry of a `PartitionSpec` cuts its dimension."""
    return math.prod(mesh.shape[name] for name in jax.tree.leaves(entry))


def mesh_of(arrays: Sequence[Array]) -> AbstractMesh:
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _typed_axes(layout: Layout, arrays: Sequence[Array]) -> Axes:
    return layout.axes(mesh_of(arrays), [jax.typeof(x).sharding.spec for x in arrays])


def varying_like(x: Array, *others: Array) -> Array:
    """Inside `shard_map`, types `x` as differing between devices wherever the others do.

    A reference needs this for a constant that starts a loop's carry.
    """
    wanted = frozenset().union(*(jax.typeof(other).manual_axis_type.varying for other in others))
    missing = wanted - jax.typeof(x).manual_axis_type.varying
    return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x


def align(layout: Layout, arrays: Sequence[Array]) -> tuple[Array, ...]:
    """Gives the operands one type: the same cuts of the rows and heads, and the rest whole."""
    arrays = layout.typed(arrays, layout.operands, arrays)
    mesh = mesh_of(arrays)
    if not mesh.explicit_axes:
        return tuple(arrays)

    def placed(x: Array, sharding: NamedSharding) -> Array:
        # An array on no mesh is whole already, and `vmap` could not map its way back there.
        stays = jax.typeof(x).sharding.mesh.empty and not any(sharding.spec)
        return x if stays else jax.reshard(x, sharding)

    return tuple(
        map(placed, arrays, _shardings(mesh, layout.operands, _typed_axes(layout, arrays)))
    )


def _without_explicit_axes(
    function: Function, layout: Layout, but: Set[str] = frozenset()
) -> Function:
    """Hides Explicit shardings from `function`, whose gathers and reshapes would reject them."""

    def wrapped(*arrays: Array) -> tuple[Array, ...]:
        mesh = mesh_of(arrays)
        axes = tuple(name for name in mesh.explicit_axes if name not in but)
        if not axes:
            return function(*arrays)
        results = _shardings(mesh, layout.results, _typed_axes(layout, arrays))
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(function, axes=axes, out_sharding=results)(*arrays)

    return wrapped


def per_device(kernel: Function, reference: Function, layout: Layout, devices: int) -> Function:
    """Calls `kernel` on each device's part. Left alone, XLA would gather it for a custom call."""

    def wrapped(*arrays: Array) -> tuple[Array, ...]:
        mesh = mesh_of(arrays)
        if mesh.auto_axes and mesh.manual_axes:
            # Inside a partial shard_map, custom_partitioning is not told the operands' specs.
            return reference(*arrays)
        if mesh.auto_axes or (mesh.empty and devices > 1):
            return _without_explicit_axes(_on_auto_axes(kernel, layout), layout)(*arrays)
        if not _typed_axes(layout, arrays):
            return kernel(*arrays)
        return reference(*arrays) if layout.is_symbolic else _on_own_parts(kernel, layout, arrays)

    return wrapped


def plainly(reference: Function, layout: Layout) -> Function:
    """Calls `reference` on each device's part where that is known, or leaves it to XLA."""

    def wrapped(*arrays: Array) -> tuple[Array, ...]:
        # Only these, since an enclosing `vmap` may have taken others.
        names = set() if layout.is_symbolic else _names(_typed_axes(layout, arrays))

        def on_own_parts(*arrays: Array) -> tuple[Array, ...]:
            return _on_own_parts(reference, layout, arrays, names)

        # The others are hidden first: inside a `shard_map`, JAX could not transpose that.
        return _without_explicit_axes(on_own_parts if names else reference, layout, names)(*arrays)

    return wrapped


def _on_own_parts(
    function: Function, layout: Layout, arrays: Sequence[Array], names: Set[str] = frozenset()
) -> tuple[Array, ...]:
    axes = _typed_axes(layout, arrays)
    function = layout.completed(function, axes)
    with jax.sharding.use_abstract_mesh(mesh_of(arrays)):
        return jax.shard_map(
            lambda *local: function(*layout.typed(local, layout.operands, local)),
            in_specs=_specs(layout.operands, axes),
            out_specs=_specs(layout.results, axes),
            axis_names=names,
        )(*arrays)


def _on_auto_axes(kernel: Function, layout: Layout) -> Function:
    """Their shardings are known only while compiling."""

    def partition(mesh: Any, operands: Any, results: Any) -> Any:
        axes = layout.axes(mesh, [_spec_on(mesh, x) for x in operands])
        inputs, outputs = (_shardings(mesh, x, axes) for x in (layout.operands, layout.results))
        return mesh, layout.completed(kernel, axes), outputs, inputs

    return partitioned(kernel, partition, decode_shardings=False, **_sharding_rule(layout))


def partitioned(function: Function, partition: Callable[..., Any], **settings: Any) -> Function:
    """`function`, which XLA cuts as `partition` says. Both are as for `custom_partitioning`."""
    result = custom_partitioning(lambda *arrays: function(*arrays))
    result.def_partition(
        partition, infer_sharding_from_operands=lambda *given: partition(*given)[2], **settings
    )
    return result


def _spec_on(mesh: Mesh, x: jax.ShapeDtypeStruct) -> P:
    """The mesh axes that cut `x`. JAX's own reading fails where XLA uses only part of an axis."""
    slices = x.sharding.devices_indices_map((mesh.size,) * x.ndim)
    starts = np.array([[part.start or 0 for part in slices[d]] for d in mesh.devices.flat])

    def axes(dim: int) -> tuple[str, ...] | None:
        grid = starts[:, dim].reshape(mesh.axis_sizes)
        steps = {name: np.diff(grid, axis=i) for i, name in enumerate(mesh.axis_names)}
        names = [name for name, step in steps.items() if step.size and (step > 0).all()]
        return tuple(sorted(names, key=lambda name: -steps[name].min())) or None

    return P(*map(axes, range(x.ndim)))


def _sharding_rule(layout: Layout) -> dict[str, Any]:
    """In Shardy's notation, where dimensions that go together must be equally long."""
    pieces, whole, sizes = layout.pieces, [], {}

    def factor(name: str, dim: int | None, size: int) -> str:
        if dim is None or (dim == SPLIT and pieces == 1):
            whole.append(name)
            return name
        if dim != SPLIT:
            return f"row{dim}"
        if size == pieces:
            return "piece"
        if f"of{size}" not in sizes:
            whole.append(f"of{size}")
        sizes[f"of{size}"] = size // pieces
        return f"(piece of{size})"

    terms = [
        " ".join(factor(f"core{i}_{j}", dim, shape[j]) for j, dim in enumerate(dims))
        for i, (dims, shape) in enumerate(
            zip(layout.operands + layout.results, layout.shapes, strict=True)
        )
    ]
    count = len(layout.operands)
    rule = f"{', '.join(terms[:count])} -> {', '.join(terms[count:])}"
    if sizes and "piece" not in rule.replace("(piece", ""):
        sizes["piece"] = pieces
    return {"sharding_rule": rule, "need_replication_factors": tuple(whole), **sizes}
