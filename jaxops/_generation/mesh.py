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
from jax.sharding import PartitionSpec as P

from jaxops._generation.sampler import Sampler
from jaxops._generation.transcript import Transcript
from jaxops._models import Cache, Model
from jaxops._models import cache as caches
from jaxops._models.model import specs
from jaxops._models.parallel import own_rows, per_device
from jaxops._models.pytrees import pytree


def agreement_for(*models: Any) -> Callable[[Any], Any]:
    """What gives every process that runs these models the first one's NumPy arrays."""
    if any(isinstance(x, Model) and x.mesh and x.mesh.is_multi_process for x in models):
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


@functools.cache
def on_each_device(program: Any) -> Any:
    """For a program from a model, its cache and more, to a result and the cache.

    It gains an argument after the cache: how many tokens each row is to keep of it.
    """

    def run(model: Model, cache: Cache, held: Array, *inputs: Any, **static: Any) -> Any:
        def local(model: Model, cache: Cache, held: Array, inputs: Any) -> Any:
            if model.mesh and model.mesh.is_multi_process:
                inputs = (_Unanimous(x) if isinstance(x, Sampler) else x for x in inputs)
            cache = Cache(cache.states, own_rows(held, cache.lengths.size))
            return program(model, cache, *inputs, **static)

        if model.mesh:
            states = caches.specs(cache, model.mesh)
            in_specs = specs(model, model.mesh), states, P(), P()
            local = per_device(local, model.mesh, in_specs, (P(), states))
        return local(model, cache, held, inputs)

    run.__name__ = program.__name__  # For logs and profiles.
    return run
