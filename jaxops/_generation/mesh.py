"""Generation on a mesh. Each program runs whole on every device, which reads only its own rows.

The logits are gathered, so every device draws, and every host sees the tokens. Unlike hosts may
round apart, so between processes the first one's clock, drafts and draws hold for all.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxops._generation.runner import Runner, Setup
from jaxops._generation.sampler import Sampler
from jaxops._generation.settings import Threads
from jaxops._generation.transcript import Transcript
from jaxops._models import Cache, Model
from jaxops._models.layers import pytree
from jaxops._models.mesh import DATA, MeshModel, cache_specs, own_rows, per_device, size_of


def runner_for(model: Model, threads: Threads, setup: Setup) -> Runner:
    return (_MeshRunner if isinstance(model, MeshModel) else Runner)(model, threads, setup)


def agreement_for(*models: Any) -> Callable[[Any], Any]:
    """What gives every process that runs these models the first one's NumPy arrays."""
    if any(isinstance(model, MeshModel) and model.mesh.is_multi_process for model in models):
        return _of_first_process
    return lambda arrays: arrays


def _of_first_process(arrays: Any) -> Any:
    with jax.set_mesh(None):
        return multihost_utils.broadcast_one_to_all(arrays)


def clock(agreed: Callable[[Any], Any]) -> float:
    """Time decides the lengths of bursts and drafts."""
    bits = np.array([time.perf_counter()]).view(np.uint32)  # JAX would round a float64.
    return agreed(bits).view(np.float64).item()


@pytree
class _Unanimous:
    """Inside `per_device`, a sampler whose draws are those of the first device."""

    sampler: Sampler

    @property
    def is_end(self) -> Array:
        return self.sampler.is_end

    def draw(
        self, logits: Array, transcript: Transcript, active: Array
    ) -> tuple[Transcript, Array]:
        axes = jax.sharding.get_abstract_mesh().axis_names
        longer, tokens = self.sampler.draw(logits, transcript, active)
        own = (jnp.where(lax.axis_index(axes) == 0, x, 0) for x in (tokens, longer.mu))
        tokens, mu = lax.psum(tuple(own), axes)
        return transcript.appended(tokens, mu, active), tokens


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
def _spread(program: Any) -> Any:
    """For a program from a model, its cache and more, to a result and the cache."""

    def spread(model: MeshModel, cache: Cache, *inputs: Any, **static: Any) -> Any:
        def local(model: MeshModel, cache: Cache, inputs: Any) -> Any:
            if model.mesh.is_multi_process:
                inputs = (_Unanimous(x) if isinstance(x, Sampler) else x for x in inputs)
            return program(_Gathered(model), cache, *inputs, **static)

        states = cache_specs(cache, model.mesh)
        specs = (model.specs(), states, P()), (P(), states)
        return per_device(local, model.mesh, *specs)(model, cache, inputs)

    return spread


@functools.cache
def _spread_change(change: Callable[..., Cache], mesh: Mesh) -> Callable[..., Cache]:
    """For one from a cache and numbers for its rows, to a cache."""

    def spread(cache: Cache, *inputs: Array, **static: Any) -> Cache:
        def local(cache: Cache, inputs: tuple[Array, ...]) -> Cache:
            return change(cache, *(own_rows(x, cache) for x in inputs), **static)

        specs = cache_specs(cache, mesh), P()
        changed = jax.eval_shape(per_device(local, mesh, specs, P()), cache, inputs)
        return per_device(local, mesh, specs, cache_specs(changed, mesh))(cache, inputs)

    return spread


class _MeshRunner(Runner):
    _model: MeshModel

    def _empty_cache(self, rows: int, capacity: int) -> Cache:
        return super()._empty_cache(rows + -rows % size_of(self._model.mesh, DATA), capacity)

    def _change(self, change: Callable[..., Cache], *inputs: Any, **static: Any) -> None:
        super()._change(_spread_change(change, self._model.mesh), *inputs, **static)

    def _run(self, program: Any, threads: int | None, *inputs: Any, **static: Any) -> Any:
        return jax.device_get(super()._run(_spread(program), threads, *inputs, **static))
