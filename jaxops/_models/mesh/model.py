"""A model whose weights and caches are sharded arrays, and how they are sharded."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jaxops._models.cache import Cache
from jaxops._models.layers import pytree, static
from jaxops._models.mesh.axes import DATA, MODEL, size_of, spec
from jaxops._models.mesh.layers import SplitModel, recast
from jaxops._models.model import Model

_REPLICATED = {"mixer_norm", "mlp_norm", "query_norm", "key_norm", "router"}
_FUSED = {"qkv", "input", "gate_up"}


def per_device(function: Callable[..., Any], mesh: Mesh, inputs: Any, outputs: Any) -> Any:
    # Unchecked, since ops type every result as varying wherever any operand does, and a cache's
    # lengths come out of the op that stores its heads.
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def own_rows(x: Array, cache: Cache) -> Array:
    """The rows of `x` that this device's `cache` is for. Any past the end of `x` are zeros."""
    if DATA not in jax.sharding.get_abstract_mesh().manual_axes:
        return x
    count = len(cache.lengths)
    rows = lax.axis_index(DATA) * count + jnp.arange(count)
    return jnp.take(x, rows, axis=0, mode="fill", fill_value=0)


def _fields(path: jax.tree_util.KeyPath) -> list[str]:
    return [key.name for key in path if isinstance(key, jax.tree_util.GetAttrKey)]


def cache_specs(cache: Cache, mesh: Mesh) -> Any:
    def of_leaf(path: jax.tree_util.KeyPath, x: Array) -> P:
        if x.ndim == 1:
            return spec(mesh, DATA)
        heads = {"conv": x.ndim - 1, "ssm": x.ndim - 3}.get(_fields(path)[-1], 1)
        return spec(mesh, DATA, *[None] * (heads - 1), MODEL)

    return jax.tree.map_with_path(of_leaf, cache)


@pytree
class MeshModel(Model):
    """`config` is the whole model's, and each mixer's config is that of a device's share."""

    mesh: Mesh = static()

    def specs(self) -> Any:
        def of_leaf(path: jax.tree_util.KeyPath, x: Array) -> P:
            fields = _fields(path)
            if fields[0] == "norm" or _REPLICATED.intersection(fields):
                return P()
            if {"output", "down"}.intersection(fields) and "experts" not in fields:
                # Cut by columns, so what it has for each row, a bias or a scale, is whole.
                return spec(self.mesh, None, MODEL) if x.ndim > 1 else P()
            if _FUSED.intersection(fields) and "experts" not in fields and x.ndim > 1:
                # One below the other, the shares would have the whole matrix's shape with its rows
                # in another order, and a checkpoint of either could be restored into the other.
                return spec(self.mesh, None, MODEL)
            return spec(self.mesh, MODEL)

        return jax.tree.map_with_path(of_leaf, self)

    def local(self) -> Model:
        """Inside `per_device`, the model that this device runs."""
        return recast(self, SplitModel if size_of(self.mesh, MODEL) > 1 else Model)

    def _empty_cache(self, batch: int, capacity: int, dtype: DTypeLike) -> Cache:
        count = size_of(self.mesh, DATA)
        if batch % count:
            raise ValueError(
                f"the mesh's 'data' axis of {count} does not divide a batch of {batch}; "
                f"the batch can be {count}, {2 * count}, {3 * count}, ..."
            )
        return _empty_cache(self, batch // count, capacity, dtype)

    @functools.partial(jax.jit, static_argnames="last_only")
    def _read(
        self, tokens: Array, cache: Cache, lengths: Array | None, last_only: bool
    ) -> tuple[Array, Cache]:
        def read(model: MeshModel, inputs: tuple[Array, Cache, Any]) -> tuple[Array, Cache]:
            return model.local()._read(*inputs, last_only=last_only)

        rows, states = spec(self.mesh, DATA), cache_specs(cache, self.mesh)
        specs = rows, states, rows
        shardings = jax.tree.map(functools.partial(NamedSharding, self.mesh), specs)
        inputs = jax.device_put((tokens, cache, lengths), shardings)
        return per_device(read, self.mesh, (self.specs(), specs), (rows, states))(self, inputs)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _empty_cache(model: MeshModel, rows: int, capacity: int, dtype: DTypeLike) -> Cache:
    empty = functools.partial(model.local()._empty_cache, rows, capacity, dtype)
    return per_device(empty, model.mesh, (), cache_specs(jax.eval_shape(empty), model.mesh))()
