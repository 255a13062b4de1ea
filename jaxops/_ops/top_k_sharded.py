"""`top_k` along a sharded axis: each device selects its own k, and only those are gathered."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxops._core import options
from jaxops._core.derivatives import differentiable_like
from jaxops._core.export import is_symbolic, unless_exported
from jaxops._core.op import Op
from jaxops._core.options import Options
from jaxops._core.sharding import partitioned, shard_count


@dataclasses.dataclass(frozen=True)
class _Selection:
    """One use of the op. It keeps the options, since rules may run after their block has ended."""

    op: Op
    k: int
    largest: bool
    sorted: bool
    implementation: str | None
    options: Options

    def __call__(self, x: Array, lengths: Array | None = None) -> tuple[Array, Array]:
        settings = {"k": self.k, "largest": self.largest, "sorted": self.sorted}
        with options.options(**dataclasses.asdict(self.options)):
            return self.op(x=x, lengths=lengths, **settings, implementation=self.implementation)


def select(op: Op, x: Array, lengths: Array | None, **settings: Any) -> tuple[Array, ...]:
    """Runs `op`, which by itself would gather a sharded last axis."""
    mesh = jax.typeof(x).sharding.mesh
    if mesh.size <= 1 or mesh.manual_axes or is_symbolic(*x.shape):
        return op(x=x, lengths=lengths, **settings)
    selection = _Selection(op, **settings, options=options.current())
    jax.eval_shape(selection, x, lengths)  # For its errors.
    return _on_mesh(selection, x, *([] if lengths is None else [lengths]))


@functools.partial(jax.jit, static_argnums=0)
def _on_mesh(selection: _Selection, *arrays: Array) -> tuple[Array, ...]:
    @custom_vmap
    def mappable(x: Array, *lengths: Array) -> tuple[Array, ...]:
        each = (jnp.broadcast_to(length, x.shape[:-1]) for length in lengths)
        explicit = jax.typeof(x).sharding.mesh.explicit_axes
        return (_over_explicit_axes if explicit else _over_auto_axes)(selection, x, *each)

    @mappable.def_vmap
    def rule(size: int, mapped: Sequence[bool], x: Array, *lengths: Array) -> Any:
        x = x if mapped[0] else jnp.broadcast_to(x, (size, *x.shape))
        if lengths and mapped[1]:
            lengths = (lax.expand_dims(lengths[0], range(1, x.ndim - lengths[0].ndim)),)
        return mappable(x, *lengths), (True, True)

    return differentiable_like(mappable, selection)(*arrays)


def _over_explicit_axes(selection: _Selection, x: Array, *lengths: Array) -> tuple[Array, ...]:
    typed = jax.typeof(x)
    if not (axes := _split_axes(typed, selection.k)):
        return selection(x, *lengths)
    rows = P(*typed.sharding.spec[:-1])
    with jax.sharding.use_abstract_mesh(typed.sharding.mesh):
        return jax.shard_map(
            functools.partial(_merged, selection, axes),
            in_specs=(typed.sharding.spec, *[rows] * len(lengths)),
            out_specs=rows,
            check_vma=False,
        )(x, *jax.reshard(lengths, rows))


def _over_auto_axes(selection: _Selection, x: Array, *lengths: Array) -> tuple[Array, ...]:
    """Their sharding is known only while compiling."""

    def partition(mesh: Mesh, operands: Any, results: Any) -> Any:
        axes = _split_axes(operands[0], selection.k)
        rows = NamedSharding(mesh, P(*_spec(operands[0])[:-1]))
        inputs = NamedSharding(mesh, P(*rows.spec, axes)), *[rows] * (len(operands) - 1)
        local = functools.partial(_merged, selection, axes) if axes else selection
        return mesh, local, (rows, rows), inputs

    rows = " ".join(f"row{i}" for i in range(x.ndim - 1))
    rule = f"{rows} n{f', {rows}' * len(lengths)} -> {rows} k, {rows} k"
    sharded = partitioned(selection, partition, sharding_rule=rule, need_replication_factors=("k",))
    # `jax.export` cannot hold the callback that partitions it.
    return unless_exported(sharded, selection, x, *lengths)


def _merged(selection: _Selection, axes: Any, x: Array, *lengths: Array) -> tuple[Array, ...]:
    """On each device. Candidates stay in the order of their indices wherever their values tie."""
    size = x.shape[-1]
    first = lax.axis_index(axes) * size
    values, indices = selection(x, *(n.clip(first, first + size) - first for n in lengths))
    if not selection.sorted:
        order = jnp.argsort(indices.astype(jnp.uint32))
        values, indices = (_pick(y, order) for y in (values, indices))
    indices = jnp.where(indices < 0, -1, indices + first)
    values, indices = lax.all_gather((values, indices), axes, axis=x.ndim - 1, tiled=True)
    # Places that were left over all come after the real candidates.
    real = (jnp.sum(indices >= 0, axis=-1, dtype=jnp.int32) for _ in lengths)
    values, places = selection(values, *real)
    return values, jnp.where(places < 0, -1, _pick(indices, places))


def _pick(x: Array, places: Array) -> Array:
    return jnp.take_along_axis(x, places, axis=-1, mode="clip")


def _spec(x: Any) -> tuple[Any, ...]:
    return (*x.sharding.spec, *[None] * x.ndim)[: x.ndim]


def _split_axes(x: Any, k: int) -> Any:
    """The mesh axes that split the last axis of `x` into equal runs of more than k, or None."""
    axes = _spec(x)[-1]
    count = shard_count(x.sharding.mesh, axes)
    return axes if count > 1 and x.shape[-1] % count == 0 and 0 < k < x.shape[-1] // count else None
