"""Generation on a mesh. Each program runs whole on every device, which reads only its own rows.

The logits are gathered, so every device draws the same tokens, and every host sees them.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxops._generation.runner import Runner, Setup
from jaxops._generation.settings import Threads
from jaxops._models import Cache, Model
from jaxops._models import cache as caches
from jaxops._models.layers import pytree
from jaxops._models.mesh import DATA, MeshModel, cache_specs, own_rows, per_device, size_of


def runner_for(model: Model, threads: Threads, setup: Setup) -> Runner:
    return (_MeshRunner if isinstance(model, MeshModel) else Runner)(model, threads, setup)


def clock_for(*models: Any) -> Callable[[], float]:
    """Time decides the lengths of bursts and drafts, on which all processes must agree."""
    meshes = [model.mesh for model in models if isinstance(model, MeshModel)]
    if not any(mesh.is_multi_process for mesh in meshes):
        return time.perf_counter

    def first_process_clock() -> float:
        bits = np.array([time.perf_counter()]).view(np.uint32)  # JAX would round a float64.
        with jax.set_mesh(None):
            return multihost_utils.broadcast_one_to_all(bits).view(np.float64).item()

    return first_process_clock


@pytree
class _Gathered:
    """Inside `per_device`, a model that takes and gives every row."""

    model: MeshModel

    def __call__(
        self, tokens: Array, cache: Cache, *, lengths: Array, last_only: bool = False
    ) -> tuple[Array, Cache]:
        logits, cache = self.model.local()(
            own_rows(tokens, cache), cache, lengths=own_rows(lengths, cache), last_only=last_only
        )
        if size_of(self.model.mesh, DATA) > 1:
            logits = lax.all_gather(logits, DATA, tiled=True)[: len(tokens)]
        return logits, cache


@functools.cache
def _spread(program: Any, **static: Any) -> Any:
    """For a program from a model, its cache and more, to a result and the cache."""

    def local(model: MeshModel, cache: Cache, inputs: Any) -> Any:
        return program(_Gathered(model), cache, *inputs, **static)

    def spread(model: MeshModel, cache: Cache, *inputs: Any) -> Any:
        states = cache_specs(cache, model.mesh)
        specs = (model.specs(), states, P()), (P(), states)
        return per_device(local, model.mesh, *specs)(model, cache, inputs)

    return jax.jit(spread, donate_argnames="cache")


@functools.cache
def _rewind_on(mesh: Mesh) -> Any:
    def local(cache: Cache, lengths: Array) -> Cache:
        return caches.rewound(cache, own_rows(lengths, cache))

    def rewind(cache: Cache, lengths: Array) -> Cache:
        states = cache_specs(cache, mesh)
        return per_device(local, mesh, (states, P()), states)(cache, lengths)

    return jax.jit(rewind, donate_argnames="cache")


class _MeshRunner(Runner):
    _model: MeshModel

    def _empty_cache(self, rows: int, capacity: int) -> Cache:
        return super()._empty_cache(rows + -rows % size_of(self._model.mesh, DATA), capacity)

    def _rebuilt(self, change: Callable[..., Cache], *old: Cache) -> Cache:
        mesh = self._model.mesh
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), old)
        inputs = tuple(cache_specs(cache, mesh) for cache in old)
        outputs = cache_specs(jax.eval_shape(change, *shapes), mesh)
        return jax.jit(per_device(change, mesh, inputs, outputs))(*old)

    def _run(self, program: Any, threads: int | None, *inputs: Any, **static: Any) -> Any:
        return jax.device_get(super()._run(_spread(program, **static), threads, *inputs))

    def _compiled(
        self, program: Any, threads: int | None, *inputs: Any, **static: Any
    ) -> jax.stages.Compiled:
        program = _rewind_on(self._model.mesh) if program is caches.rewound else program
        return super()._compiled(program, threads, *inputs, **static)
